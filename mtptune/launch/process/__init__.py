"""Child processes, and what they use."""
