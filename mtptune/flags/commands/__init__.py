"""Settings to a command line and back."""
