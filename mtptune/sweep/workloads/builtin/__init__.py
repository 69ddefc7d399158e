"""The prompts that come with mtptune."""
