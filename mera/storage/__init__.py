"""Where a workload keeps what all its machines need: a folder, or a bucket."""
