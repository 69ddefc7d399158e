"""What the measurement does, not how fast it comes out: benchmarks/bandwidth.py judges that."""

import os
from collections import Counter

import numpy as np
import pytest

from mtptune.core.text import MIB
from mtptune.probe import bandwidth, machine
from mtptune.probe.bandwidth import Bandwidth, buffer_bytes, spread_cpus, thread_counts
from mtptune.probe.kernels import FILL, kernels
from mtptune.probe.machine import current_profile
from mtptune.probe.profile import Cpu, Memory, Node, Profile
from mtptune.probe.profile_files import read_profile, save_profile
from mtptune.probe.topology import Topology
from tests.support.machines import dmidecode_text, linux_files, write_files


@pytest.fixture
def brief(monkeypatch):
    """Real threads and memory, but little of each."""
    monkeypatch.setattr(bandwidth, "WINDOW_S", 0.002)
    monkeypatch.setattr(bandwidth, "CHUNK_BYTES", MIB)
    monkeypatch.setattr(bandwidth, "buffer_bytes", lambda *args: 8 * MIB)


def sets(*groups):
    return [frozenset(group) for group in groups]


@pytest.mark.parametrize("name", kernels())
def test_each_kernel_reads_to_the_last_cache_line(name):
    chunk = np.full(4096, FILL, dtype=np.uint64)
    read = kernels()[name](chunk)
    before = read()
    chunk[-8:] = 0xFF << 56
    assert read() != before


def test_a_trial_reads_every_chunk_on_a_pinned_thread(brief):
    own = os.sched_getaffinity(0)
    cpus = sorted(own)[:2]
    work = bandwidth.deal(bandwidth.allocate(8 * MIB, cpus), cpus)
    seen = set()

    def spy(chunk):
        return lambda: seen.add((chunk.ctypes.data, *os.sched_getaffinity(0)))

    bandwidth.run_trial(work, spy)
    assert seen == {(chunk.ctypes.data, cpu) for cpu, chunks in work.items() for chunk in chunks}
    assert len(seen) == 8
    assert os.sched_getaffinity(0) == own


def test_threads_go_round_nodes_and_caches_before_doubling_up():
    nodes = [Node(id=0, cpus="0-3,8-11"), Node(id=1, cpus="4-7,12-15")]
    topology = Topology(
        online=frozenset(range(16)),
        cores=sets(*((core, core + 8) for core in range(8))),
        l3_groups=sets(*((n, n + 1, n + 8, n + 9) for n in range(0, 8, 2))),
    )
    assert spread_cpus(Profile(numa=nodes), topology)[:9] == [0, 4, 2, 6, 1, 5, 3, 7, 8]


def test_fast_cores_come_first_and_a_quota_is_kept():
    topology = Topology(
        frozenset(range(6)), cores=sets([0], [1], [2, 3], [4, 5]), performance=sets(range(2, 6))[0]
    )
    assert spread_cpus(Profile(cpu=Cpu(usable_threads=5)), topology) == [2, 4, 0, 1, 3]


def test_the_curve_and_its_knee():
    assert thread_counts(14, 28) == [1, 2, 3, 4, 7, 8, 10, 14, 28]
    assert Bandwidth("memchr", {1: 12, 4: 44, 8: 60, 14: 62, 28: 59}).knee_threads == 8


def test_the_buffer_dwarfs_the_caches_or_nothing_is_measured():
    def size(free_gib):
        return buffer_bytes(Profile(cpu=Cpu(l3_mib=768), memory=Memory(available_gib=free_gib)), 64, 1)

    assert size(500) >= 8 * 768 * MIB
    assert 4 * 768 * MIB <= size(12) <= 4096 * MIB
    assert size(4) is None


@pytest.mark.parametrize("lands_on", [(0, 1), (0, 0)], ids=["placed", "second-node-full"])
def test_nodes_are_measured_only_where_their_pages_landed(brief, monkeypatch, lands_on):
    counts = [Counter(lands_on[:0]), Counter(lands_on[:1]), Counter(lands_on[:1]), Counter(lands_on)]
    monkeypatch.setattr(bandwidth, "_pages_by_node", iter(counts).__next__)
    profile = Profile(numa=[Node(id=0, cpus=[0]), Node(id=1, cpus=[1]), Node(id=2)])
    result = bandwidth.measure_bandwidth(profile, Topology(frozenset({0, 1})))
    assert set(result.local) == set(lands_on)
    assert {node: reader for node, (reader, _) in result.remote.items()} == {n: 1 - n for n in lands_on}


def test_probe_measures_and_later_commands_reuse_it(cli, brief, home):
    measured = cli("probe", "--json").json
    assert measured["source"] == "measured"
    assert measured["memory"]["read_gbs"] == max(p["read_gbs"] for p in measured["memory"]["read_by_threads"])
    assert "Read GB/s" in cli("profiles", "show", home / "profile.yaml").out

    saved = read_profile(home / "profile.yaml")
    marked = saved.model_copy(update={"memory": saved.memory.model_copy(update={"read_gbs": 0.001})})
    save_profile(marked, home / "profile.yaml")
    assert machine.current_profile().memory.read_gbs == 0.001

    other_cpu = marked.cpu.model_copy(update={"isa": ["amx", "sve"]})
    save_profile(marked.model_copy(update={"cpu": other_cpu}), home / "profile.yaml")
    assert machine.current_profile().memory.read_gbs != 0.001

    (home / "profile.yaml").write_text("{torn")
    assert machine.current_profile().memory.read_gbs == read_profile(home / "profile.yaml").memory.read_gbs


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (Bandwidth("memchr", {4: 62.0}), set()),
        (Bandwidth("memchr", {4: 30.0}), {"bandwidth-below-peak"}),
        (Bandwidth("memchr", {4: 62.0}, cpu_share=0.5), {"bandwidth-disturbed"}),
        (None, {"bandwidth-not-measured"}),
    ],
)
def test_findings_about_the_measurement(monkeypatch, tmp_path, result, expected):
    write_files(tmp_path, linux_files() | {"dimms": dmidecode_text("*A1, *B1, *C1, *D1")})
    monkeypatch.setattr(machine, "LIVE_ROOT", tmp_path)
    monkeypatch.setattr(bandwidth, "measure_bandwidth", lambda *args: result)
    assert {
        finding.id for finding in machine.probe_machine(dmidecode=tmp_path / "dimms").findings
    } == expected


@pytest.mark.parametrize(("cpu_share", "kept_gbs"), [(0.5, 50), (1, 20)])
def test_a_probe_of_a_busy_machine_does_not_replace_a_better_one(
    cli, monkeypatch, tmp_path, cpu_share, kept_gbs
):
    results = iter([Bandwidth("sum", {1: 50}), Bandwidth("sum", {1: 20}, cpu_share=cpu_share)])
    monkeypatch.setattr("mtptune.probe.bandwidth.measure_bandwidth", lambda *_: next(results))
    cli("probe", "-o", tmp_path / "m.yaml")
    said = cli("probe", "-o", tmp_path / "m.yaml").out
    assert current_profile().memory.read_gbs == read_profile(tmp_path / "m.yaml").memory.read_gbs == kept_gbs
    assert ("was busy" in said) == (cpu_share < 1)
