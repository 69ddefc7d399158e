"""Working out what any speculation would have done, from answers that were recorded once."""
