"""Finding engines, and one server's life."""
