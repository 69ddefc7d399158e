"""A proxy between a client and its server, which saves the requests for a sweep."""
