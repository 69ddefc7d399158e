"""The watchdog that ends a server when mtptune dies without cleaning up, as under kill -9.

It runs as a script in the server's process group and waits for the end of a pipe that only mtptune
holds. The kernel's parent-death signal would not do: it is Linux's alone, fires when the starting
thread ends, and does not reach the child of a wrapper script.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

GRACE_S = 2.0
POSIX = os.name == "posix"


def family(roots: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Those of `roots` that still run, with all their descendants."""
    found: list[psutil.Process] = []
    for root in roots:
        if root not in found and _alive(root):
            with suppress(psutil.Error):
                found += [root, *root.children(recursive=True)]
    return list(dict.fromkeys(found))


def group_members(leader: int) -> list[psutil.Process]:
    """The processes in the watchdog's group, among them any that a wrapper left behind."""
    members = []
    for pid in psutil.pids() if POSIX else ():
        with suppress(OSError, psutil.Error):
            if pid != leader and os.getpgid(pid) == leader:
                members.append(psutil.Process(pid))
    return members


def end(processes: list[psutil.Process]) -> None:
    """Ask, then insist, and return once their memory is free. psutil guards against a reused pid."""
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
            process.resume()  # a stopped process acts on no signal but SIGKILL
    if not _wait(processes, GRACE_S):
        killed = []
        for process in family(processes):
            with suppress(psutil.Error):
                process.kill()
                killed.append(process)
        _wait(killed, 60)  # unmapping hundreds of GiB takes a while


def _alive(process: psutil.Process) -> bool:
    try:
        # The first thread shows as a zombie while the others are still releasing memory.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def _wait(processes: list[psutil.Process], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while any(map(_alive, processes)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _watch(owner: int) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    os.write(1, b"\n")
    roots = []
    # A fork of the owner would keep the pipe open, so look at the parent too.
    while not POSIX or os.getppid() == owner:
        if POSIX and not select.select([0], [], [], 1.0)[0]:
            continue
        if not (pid := os.read(0, 64)):
            break
        with suppress(psutil.Error):
            roots.append(psutil.Process(int(pid)))
    end(family([*roots, *group_members(os.getpid())]))
    if POSIX:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
