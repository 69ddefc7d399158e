"""What a server is sent."""
