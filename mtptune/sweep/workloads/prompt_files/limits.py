"""How much is read, and how much of it is kept. docs/prompts.md states these."""

from mtptune.core.text import MIB

MOST_BYTES = 2048 * MIB  # of a file, a folder or an unpacked ZIP; reading more would take minutes
MOST_FILES = 10_000  # a guess: more suggests the wrong folder
MOST_REQUEST_CHARS = 32 * MIB  # far beyond any context, to leave room for images
MOST_WORKLOADS = 12  # every launch answers each of them; a guess

# Input up to this size is never sampled, since stored runs hash all its prompts. Plain text ends here.
WHOLE_BYTES = 64 * MIB
# For larger input. With the reader's own needs, these two keep the process under 300 MB.
KEPT_BYTES = 64 * MIB
MOST_REQUESTS = 300_000  # the index takes about 400 bytes for each
