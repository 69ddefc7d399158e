"""Finding, inspecting and installing builds of llama-server."""
