"""Checks, which need no key, and grades, which have one."""
