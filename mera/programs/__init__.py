"""Skills as programs: the library, and the inducers that write it. See docs/concepts/programs.md."""
