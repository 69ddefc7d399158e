"""What a GGUF header says."""
