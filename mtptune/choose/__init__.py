"""Which file, which cache type and how much context."""
