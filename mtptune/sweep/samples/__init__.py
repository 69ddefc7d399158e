"""One measurement, and the statistics of many."""
