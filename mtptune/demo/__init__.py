"""The sample models."""
