"""One module for each way to spend a budget."""
