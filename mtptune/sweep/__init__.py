"""Workloads, the runner, the store, statistics and the strategies."""
