"""Putting a finished run's winner to use: what to launch, what to trust in it, and sharing it."""
