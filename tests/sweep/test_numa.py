"""Runs on a machine that is said to have two NUMA nodes, or a driver that hides processes."""

import csv
import shutil
import sys
from contextlib import ExitStack

import pytest

from mtptune.flags.commands.command import Command
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.process import meters
from mtptune.launch.process.page_cache import evict
from mtptune.launch.server import numa_eviction, numa_placement
from mtptune.launch.server.client import Client
from mtptune.sweep.measure import pool
from mtptune.sweep.measure.block import Ask
from mtptune.sweep.measure.budget import Waits
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.conversation import Texts
from mtptune.sweep.measure.schedule import Send, Start
from mtptune.sweep.measure.timing import WARM_UP
from mtptune.sweep.steps.noise_warnings import doubts
from tests.support.fake_server import launches
from tests.support.sweeps import rows

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


@pytest.fixture
def evicted(monkeypatch):
    paths = []
    monkeypatch.setattr(numa_eviction, "memory_nodes", lambda: {0, 1})
    monkeypatch.setattr(numa_eviction, "evict", lambda path: (paths.append(path), evict(path)))
    return paths


def launch(tmp_path, server, model, under_test=()):
    args = ("-m", str(model), "-t", "1", "-c", "1024", "-np", "1", "--numa", "distribute")
    command, settings = Command(str(server), args), Settings(numa="distribute")
    config = Config(
        "c", "spread", inspect_engine(server), command, settings, under_test=frozenset(under_test)
    )
    with ExitStack() as stack:
        process = pool.ServerPool(tmp_path, Texts(24, {})).start(Start(config), 1, Waits(120, 120), stack)
        (sample,) = process.send(Send(config, config, [Ask(WARM_UP)]))
    return sample


def pages_lie(monkeypatch, model, pages):
    text = "7f00 default file={} {} kernelpagesize_kB=4"
    monkeypatch.setattr(numa_placement, "read_numa_maps", lambda _: text.format(model, pages()))


@pytest.mark.parametrize(("under_test", "status"), [(["numa"], "void"), (["ubatch"], "ok")])
def test_misplaced_pages_void_only_a_test_of_numa(
    tmp_path, fake, model, evicted, monkeypatch, under_test, status
):
    pages_lie(monkeypatch, model, lambda: "N0=97 N1=3")
    sample = launch(tmp_path, fake(), model, under_test)
    assert (sample.status, sample.node_shares) == (status, {0: 0.97, 1: 0.03})
    assert sample.reason == ("no_effect" if status == "void" else None)
    (said,) = (finding for finding in doubts([sample], 2) if finding.id == "numa-pages-misplaced")
    assert "97% on node 0" in said.message


def test_paging_in_goes_on_until_the_mapped_pages_stop_growing(tmp_path, fake, model, evicted, monkeypatch):
    asked, complete = [], Client.complete

    def counted(client, tokens, **options):
        asked.append(options["max_tokens"])
        return complete(client, tokens, **options)

    monkeypatch.setattr(Client, "complete", counted)
    monkeypatch.setattr(numa_placement, "cached_share", lambda _: 0.3)
    pages_lie(monkeypatch, model, lambda: "N0={0} N1={0}".format(100 + 100 * min(3, asked.count(1))))
    assert launch(tmp_path, fake(), model).status == "ok"
    assert asked[1:-1] == [1] * 4


def test_a_bench_evicts_at_each_change_of_policy_and_tables_the_shares(
    cli, tmp_path, fake, model, evicted, monkeypatch
):
    pages_lie(monkeypatch, model, lambda: "N0=50 N1=50")
    server, run = fake(), tmp_path / "run"
    commands = [f"{server} -m {model} {more}" for more in ("-ub 64", "-ub 128", "--numa distribute")]
    monkeypatch.setattr(numa_eviction, "cached_share", lambda _: 0)
    assert cli("bench", *commands, "-o", run, "--rounds", 2, "--tokens", 24, "--workload", "code").code == 0
    policies = ["--numa" in start["args"] for start in launches(server)]
    assert len(evicted) == 1 + sum(map(bool.__ne__, policies, policies[1:])) < len(policies)
    assert rows(run)[0]["node_shares"] == {"0": 0.5, "1": 0.5}
    with (run / "samples.csv").open() as table:
        assert {row["node_shares"] for row in csv.DictReader(table)} == {"N0=0.5 N1=0.5"}


def test_a_real_server_is_paged_in_and_its_pages_are_found(
    tmp_path, server_path, mtp_model, evicted, monkeypatch
):
    monkeypatch.setattr(numa_placement, "cached_share", lambda _: 0)
    model = shutil.copy(mtp_model, tmp_path / "my model.gguf")
    sample = launch(tmp_path, server_path, model)
    assert (sample.status, evicted) == ("ok", [model])
    assert sum(sample.node_shares.values()) == pytest.approx(1, abs=0.01)


def test_the_cards_are_read_before_the_server_starts(tmp_path, fake, model, monkeypatch):
    server = fake(gpus=["RTX 3090"])

    def used_mib(*_):
        return [500 + 3000 * len(launches(server))]

    monkeypatch.setattr(pool, "cards_used_mib", used_mib)
    monkeypatch.setattr(meters.Nvml, "used_mib", used_mib)
    sample = launch(tmp_path, server, model)
    assert (sample.vram_mib, sample.vram_from) == (3000, "card")
