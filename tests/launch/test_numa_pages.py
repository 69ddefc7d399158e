"""Eviction on real files, and placement on written numa_maps."""

import mmap
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.flags.capabilities import of_dialect
from mtptune.flags.commands.command import Command
from mtptune.flags.tables.settings import Settings
from mtptune.launch.process import page_cache
from mtptune.launch.process.numa_maps import parse_numa_maps, read_numa_maps
from mtptune.launch.process.page_cache import cached_share, evict
from mtptune.launch.server import numa_eviction
from mtptune.launch.server.numa_eviction import Eviction, Evictor
from mtptune.launch.server.numa_placement import fault_of
from mtptune.probe.numa import memory_nodes
from tests.support.machines import NODE, linux_files, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

IK = of_dialect("ik")
MAPS = r"""5581c0000000 default file=/opt/bin/llama-server mapped=900000 N1=900000 kernelpagesize_kB=4
5581c2000000 default heap anon=256 dirty=256 N0=256 kernelpagesize_kB=4
7f0000000000 interleave:0-1 file=/models/my\040N1\0759.gguf mapped=2048 N0=1024 N1=1024 kernelpagesize_kB=4
7f1000000000 interleave:0-1 file=/anon_hugepage\040(deleted) huge anon=3 N0=1 N1=2 kernelpagesize_kB=2048
7f2000000000 default
"""


@pytest.fixture
def write(tmp_path):
    def make(name):
        (path := tmp_path / name).write_bytes(os.urandom(8 << 20))
        return path

    if _is_tmpfs(tmp_path):
        pytest.skip("the temporary folder is in RAM")
    return make


def _is_tmpfs(path):
    device = path.stat().st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines())
    return any(words[2] == f"{os.major(device)}:{os.minor(device)}" and "tmpfs" in words for words in mounts)


@pytest.fixture
def two_nodes(monkeypatch):
    monkeypatch.setattr(numa_eviction, "memory_nodes", lambda: {0, 1})


@contextmanager
def held(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        mapping.read()
        yield


def evicts(evictor, model, *args, prefix=()):
    model.read_bytes()
    evictor.before_launch(Command("llama-server", ("-m", str(model), *args), prefix), IK)
    return cached_share(model) < 0.5


@pytest.mark.parametrize("is_own", [True, False], ids=["by mincore", "by reading"])
def test_a_fresh_file_is_evicted_unless_it_is_mapped(write, monkeypatch, is_own):
    if not is_own:
        monkeypatch.setattr(os, "geteuid", lambda: -1)
        monkeypatch.setattr(os, "access", lambda *_: False)
        monkeypatch.delattr(page_cache, "_by_mincore")
    path = write("model.gguf")
    with held(path):
        evict(path)
        assert cached_share(path) == 1
    path = write("other.gguf")
    evict(path)
    assert cached_share(path) < numa_eviction.STALE_SHARE


def test_only_a_change_of_policy_evicts(write, two_nodes):
    model, evictor, pinned = write("model.gguf"), Evictor(), ("numactl", "--membind=1")
    assert evicts(evictor, model)
    assert not evicts(evictor, model, "-ub", "128", "-t", "4")
    assert evicts(evictor, model, "--numa", "distribute")
    assert not evicts(evictor, model, "--numa", "distribute")
    assert evicts(evictor, model, "--numa", "distribute", "--no-mmap")
    assert evicts(evictor, model, "--numa", "distribute", "--no-mmap", prefix=pinned)


def test_a_worker_remembers_its_run_until_another_run_launches(write, two_nodes):
    model = write("model.gguf")
    assert [evicts(Evictor(run), model) for run in "aaba"] == [True, False, True, True]


def test_one_node_is_left_alone(write, monkeypatch):
    monkeypatch.setattr(numa_eviction, "memory_nodes", lambda: {0})
    assert not evicts(Evictor(), write("model.gguf"), "--numa", "distribute")


def test_a_node_without_memory_does_not_count(tmp_path):
    assert memory_nodes(write_files(tmp_path, linux_files(sockets=2))) == {0, 1}
    assert memory_nodes(write_files(tmp_path, {f"{NODE}/has_memory": "1"})) == {1}


@pytest.mark.parametrize("drafter", [("-md", "{}"), ("--draft-params", "-m {} -c 512")])
def test_every_shard_and_the_drafter_are_evicted(write, two_nodes, drafter):
    files = [write(name) for name in ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "draft.gguf")]
    evicts(Evictor(), files[0], drafter[0], drafter[1].format(files[2]))
    assert [cached_share(path) for path in files] == [0, 0, 0]


def test_a_failed_eviction_is_seen_and_tried_again(write, two_nodes):
    model, evictor = write("model.gguf"), Evictor()
    with held(model):
        assert evictor.before_launch(Command("s", ("-m", str(model))), IK).has_failed
    assert evicts(evictor, model)


def test_the_model_and_private_memory_count_by_their_page_size_and_programs_do_not():
    landing = parse_numa_maps(MAPS, {"my N1=9.gguf"})
    assert (landing.mapped, landing.private) == ({0: 4 << 20, 1: 4 << 20}, {0: 3 << 20, 1: 4 << 20})
    assert (landing.policy, landing.policy_nodes) == ("interleave", {0, 1})
    assert landing.shares == {0: 0.467, 1: 0.533}


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA support")
def test_this_kernels_own_text_is_read(write):
    with held(path := write("a b=c.gguf")):
        assert parse_numa_maps(read_numa_maps(os.getpid()), {path.name}).mapped_bytes == 8 << 20


@given(st.integers(0, len(MAPS)), st.integers(0, 80), st.text(max_size=8) | st.from_regex(r" N\d+=\d+ "))
def test_damaged_text_gives_shares_that_add_up_or_nothing(start, length, noise):
    landing = parse_numa_maps(MAPS[:start] + noise + MAPS[start + length :], {"my N1=9.gguf"})
    assert landing is None or sum(landing.shares.values()) == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(
    ("settings", "policy", "mapped", "private", "stale", "said"),
    [
        ({"numa": "distribute"}, "default", (48, 52), (5, 0), 0, None),
        ({"numa": "distribute"}, "default", (100, 0), (5, 0), 0, "100% on node 0, not spread"),
        ({"numa": "distribute"}, "default", (50, 50), (5, 0), 1, "100% of the model could not be evicted"),
        ({"numa": "distribute", "mlock": True}, "default", (100, 0), (5, 0), 0, None),
        ({"numa": "distribute", "mmap": False}, "default", (0, 0), (100, 0), 1, None),
        ({"numa": "interleave"}, "interleave:0-1", (50, 50), (3, 3), 1, None),
        ({"numa": "interleave"}, "interleave:0-1", (0, 0), (20, 80), 0, "not evenly on nodes 0, 1"),
        ({"numa_node": 1}, "bind:1", (2, 98), (0, 5), 0, None),
        ({"numa_node": 1}, "bind:1", (60, 40), (0, 5), 0.6, "not on node 1 alone"),
        ({"numa_node": 1}, "default", (100, 0), (5, 0), 0, "not on node 1 alone"),
        ({}, "bind=static:0", (50, 50), (5, 0), 0, "not on node 0 alone"),
        ({"numa": "off"}, "default", (100, 0), (5, 0), 0, None),
        ({"numa": "off"}, "default", (100, 0), (5, 0), 0.5, "as an earlier reader left them"),
    ],
)
def test_a_policy_is_judged_by_where_the_pages_lie(settings, policy, mapped, private, stale, said):
    text = "".join(
        f"7f00 {policy} {what} N0={pages[0]} N1={pages[1]} kernelpagesize_kB=4\n"
        for what, pages in (("file=/m.gguf", mapped), ("anon=1", private))
    )
    fault = fault_of(parse_numa_maps(text, {"m.gguf"}), Settings(**settings), Eviction((), 1, stale))
    assert said in fault if said else fault is None
