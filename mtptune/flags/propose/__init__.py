"""The settings to start from, and what to expect of them."""
