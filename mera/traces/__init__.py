"""From log files to the lake: slices, tapes, signatures and splits."""
