"""The supported Python interface."""
