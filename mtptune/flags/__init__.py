"""Facts in, settings and argv out. Nothing here starts a process."""
