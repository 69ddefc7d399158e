"""A run's winner in the forms that people deploy: one module for each format."""
