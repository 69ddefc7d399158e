"""The user's own prompts, from the files that people have."""
