"""The student: how it is prompted, loaded and run."""
