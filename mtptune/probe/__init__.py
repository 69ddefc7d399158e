"""What a machine is, and what holds it back."""
