"""`make bench-NAME` runs `NAME.py`. Its last line of output is a JSON object."""
