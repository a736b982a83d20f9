"""The `mera` command."""
