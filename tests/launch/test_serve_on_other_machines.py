"""`launch` with two NUMA nodes and on Windows, both pretended."""

import signal

import psutil
import pytest

from mtptune.flags.capabilities import of_dialect
from mtptune.launch.server import numa_eviction, numa_placement
from mtptune.launch.server import serve as serving
from mtptune.launch.server import server as servers

pytestmark = pytest.mark.slow


def until_ctrl_c(command):
    seen = []

    def on_ready(ready):
        seen.append(ready)
        signal.raise_signal(signal.SIGINT)

    return serving.serve(command, of_dialect("ik"), "127.0.0.1", 0, on_ready), seen[0]


def test_ctrl_c_ends_the_server_where_psutil_has_no_such_signal(fake, monkeypatch):
    def as_on_windows(*_):
        raise ValueError("only SIGTERM, CTRL_C_EVENT and CTRL_BREAK_EVENT signals are supported on Windows")

    monkeypatch.setattr(psutil.Process, "send_signal", as_on_windows)
    for module in (serving, servers):
        monkeypatch.setattr(module, "HAS_SIGNALS", False)
    ended, ready = until_ctrl_c(fake())
    assert (ended.code, ended.findings) == (130, [])
    assert not psutil.pid_exists(ready.pid)


@pytest.mark.parametrize(("pages", "in_effect"), [("N0=50 N1=50", True), ("N0=100", False)])
def test_a_launch_evicts_and_says_where_the_pages_lie(fake, monkeypatch, pages, in_effect):
    command, evicted = fake(args=("--numa", "distribute")), []
    maps = f"7f00 default file={command.program} {pages} kernelpagesize_kB=4"
    monkeypatch.setattr(numa_eviction, "memory_nodes", lambda: {0, 1})
    monkeypatch.setattr(numa_eviction, "evict", evicted.append)
    monkeypatch.setattr(numa_eviction, "cached_share", lambda _: 0)
    monkeypatch.setattr(numa_placement, "read_numa_maps", lambda _: maps)
    _, ready = until_ctrl_c(command)
    assert list(map(str, evicted)) == [command.program]
    assert [(e.in_effect, "on node 0" in e.evidence) for e in ready.effects] == [(in_effect, True)]
    assert [finding.id for finding in ready.findings] == ([] if in_effect else ["numa-pages-misplaced"])
