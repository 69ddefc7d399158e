"""`python -m mtptune.launch.process.install_guard WORK COMMAND...` runs COMMAND while stdin stays open.

The system closes that pipe however our parent ends, kill -9 included. The guard then ends the whole build
and deletes the folder WORK. A process group would not do: Ninja gives each compiler its own.
"""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import psutil


def main(work: str, *command: str) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    abandoned, over = threading.Event(), threading.Event()

    def watch_parent() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        abandoned.set()
        over.set()

    def watch_child() -> None:
        child.wait()
        over.set()

    for watch in (watch_parent, watch_child):
        threading.Thread(target=watch, daemon=True).start()
    over.wait()
    if not abandoned.is_set():
        return child.returncode
    _kill_descendants()
    shutil.rmtree(work, ignore_errors=True)
    return 1


def _kill_descendants() -> None:
    """Freeze them first, so that none starts another or is orphaned before we have seen it."""
    frozen: set[psutil.Process] = set()
    while fresh := set(psutil.Process().children(recursive=True)) - frozen:
        for process in fresh:
            with suppress(psutil.Error):
                process.suspend()
        frozen |= fresh
    for process in frozen:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(list(frozen), timeout=1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
