"""What is wrong with some settings. `flags`, `check` and `sweep` all ask `judge`."""
