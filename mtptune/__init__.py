"""Find and prove the fastest llama.cpp settings. The supported Python interface is mtptune.api."""
