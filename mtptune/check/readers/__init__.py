"""Pasted text in, commands out."""
