"""A measured server's own copy of its dynamic lookup cache (-lcd), which the engine rewrites as it exits."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mtptune.core.errors import InputError
from mtptune.flags.capabilities import Capabilities
from mtptune.flags.commands.argv import Flags, joined, split_flags
from mtptune.flags.commands.command import Command


@contextmanager
def throwaway_lookup_cache(command: Command, caps: Capabilities) -> Iterator[Command]:
    """Yield `command` with a copy, so that the user's file is kept and no launch learns from another."""
    flags = Flags(split_flags(command.args, caps))
    if not (given := flags.value("-lcd")):
        yield command
        return
    with tempfile.TemporaryDirectory(prefix="mtptune-", ignore_cleanup_errors=True) as folder:
        copy = Path(folder) / "lookup-cache.bin"
        try:
            if Path(given).is_file():
                shutil.copyfile(given, copy)
        except OSError as error:
            raise InputError(
                f"The lookup cache {given} cannot be copied: {error.strerror}.",
                "Mend that, or leave -lcd out.",
            ) from error
        flags.drop("-lcd")
        yield replace(command, args=(*joined(flags.groups), "-lcd", str(copy)))
