"""The default strategy. The rest of mtptune knows only `strategy.Search`."""
