"""Settings to a command line and back, in any dialect.

The mapping itself is in `table`, `stages` and `drafter_flags`.
"""

from mtptune.flags.catalogue import canonical
from mtptune.flags.reading import Parsed, read_settings
from mtptune.flags.rendering import Rendered, render
from mtptune.flags.words import split_flags, without_address

__all__ = ["Parsed", "Rendered", "canonical", "read_settings", "render", "split_flags", "without_address"]
