"""Where the weights go, how much memory that takes, and how fast it should be."""
