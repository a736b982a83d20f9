"""Supervised fine-tuning of the adapter."""
