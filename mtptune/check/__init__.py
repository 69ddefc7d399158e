"""Explaining and correcting a command that the user gives."""
