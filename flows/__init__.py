"""Prefect flows. Installed as `mera.flows`."""
