"""The steps of reviewing a command. `check.review` runs them in order."""
