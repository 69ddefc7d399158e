"""The log of `launch`, and the logs that are kept of servers that ended badly."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from mtptune.core.errors import MtptuneError
from mtptune.core.files import OWNER_ONLY, home, write_atomic, writing
from mtptune.launch.server.address import LOOPBACK
from mtptune.launch.server.server import log_ends

KEPT_LOGS = 5  # of each ending, for each address

# Counted apart, so that the failed restarts after a crash cannot push out the crash's own log.
Ending = Literal["crash", "failed-load"]


class LaunchLog:
    """One file for each address, which only its owner can read, since it may hold prompts."""

    def __init__(self, host: str, port: int, *, asked_port: int) -> None:
        stem = "launch" if host == LOOPBACK else f"launch-{host.replace(':', '_')}"
        self.path = home() / "logs" / f"{stem}-{port}.log"
        self._running = self.path.with_suffix(".running")
        self._kept_stem = f"{stem}-{asked_port}"  # launches with --port 0 share one limit

    def begin(self) -> None:
        """Start an empty log. The last one is kept if mtptune died with its server, as in a power cut."""
        if self._running.exists():
            self.keep("crash")
        write_atomic(self.path, b"", mode=OWNER_ONLY)
        with writing(self._running):
            self._running.touch()

    def end(self) -> None:
        """Let the next launch replace the log."""
        with suppress(OSError):
            self._running.unlink()

    def keep(self, ending: Ending) -> Path:
        """Move the log's start and end out of the next launch's way, and return where they are."""
        prefix = f"{self._kept_stem}.{ending}-"
        kept = self.path.with_name(f"{prefix}{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.log")
        try:
            self.path.rename(kept)  # needs no room, so it works on a full disk
        except OSError:
            return self.path
        self.end()
        with suppress(OSError, MtptuneError):
            earlier = sorted(set(kept.parent.glob(f"{prefix}*.log")) - {kept}, reverse=True)
            for old in earlier[KEPT_LOGS - 1 :]:
                old.unlink()
            write_atomic(kept, log_ends(kept), mode=OWNER_ONLY)
        return kept
