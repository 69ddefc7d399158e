"""Models by name: the caches on this machine, the Hugging Face Hub, and the drafters that go with them."""
