"""Candidates in MLflow, and which of them is live."""
