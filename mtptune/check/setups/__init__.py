"""The files in which people keep their servers, each read as its own tool reads it."""
