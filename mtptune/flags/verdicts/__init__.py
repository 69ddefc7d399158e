"""The steps of reviewing a command. `flags.review` runs them in order."""
