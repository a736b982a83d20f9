"""Which calls the student tries, and how sure it must be."""
