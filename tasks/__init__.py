"""Prefect tasks, one per stage of the cycle. Installed as `mera.tasks`."""
