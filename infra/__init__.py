"""The stack without Docker: `python -m infra`."""
