"""The drafters that copy from earlier text, each by its engine's own rule, quirks included."""
