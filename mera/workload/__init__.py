"""A workload: its settings and its folder."""
