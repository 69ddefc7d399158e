import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest

from mtptune.launch.process import meters, resource_monitor
from mtptune.launch.process.meters import Nvml, Rapl, cards_used_mib, drm_vram_mib, smi_vram_mib
from mtptune.launch.process.resource_monitor import Sampler

MIB = 1 << 20


@pytest.fixture
def worker():
    """A process that runs each line it is sent."""
    code = "import sys, time\nfor line in sys.stdin: exec(line); print(flush=True)"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:

        def run(line):
            child.stdin.write(f"{line}\n".encode())
            child.stdin.flush()
            child.stdout.readline()

        run("pass")
        yield SimpleNamespace(pid=child.pid, run=run)


@pytest.fixture(autouse=True)
def cards(monkeypatch):
    """The cards that NVML sees. One that lacks an attribute does not support that query."""
    found = []

    def query(name):
        def read(card):
            if not hasattr(card, name):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return getattr(card, name)

        return read

    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(found),
        "nvmlDeviceGetHandleByIndex": found.__getitem__,
        "nvmlDeviceGetComputeRunningProcesses": query("compute"),
        "nvmlDeviceGetGraphicsRunningProcesses": query("graphics"),
        "nvmlDeviceGetTotalEnergyConsumption": query("millijoules"),
        "nvmlDeviceGetMemoryInfo": query("memory"),
        "nvmlDeviceGetPowerUsage": query("milliwatts"),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.setattr(resource_monitor, "SHORTEST_WINDOW_S", 0)
    return found


def using(pid, mib):
    return SimpleNamespace(pid=pid, usedGpuMemory=mib and mib * MIB)


def zone(root, number, name, joules):
    folder = root / "sys/class/powercap" / f"intel-rapl:{number}"
    folder.mkdir(parents=True, exist_ok=True)
    for file, value in {
        "name": name,
        "max_energy_range_uj": 1000 * 10**6,
        "energy_uj": joules * 10**6,
    }.items():
        (folder / file).write_text(f"{value}\n")


def test_a_real_server_is_measured(real, ask):
    with real() as server, Sampler(server.pid) as watch, watch.window() as usage:
        ask(server, max_tokens=200)
    assert 5 < usage.rss_mib < 4000
    assert usage.cpu_percent > 0
    assert usage.other_cpu_percent >= 0


def test_a_peak_in_the_middle_of_a_window_is_kept_and_not_carried_over(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(resource_monitor, "MAX_CPU_SHARE", 1)
    with Sampler(worker.pid, root=tmp_path, interval_s=0.01) as watch:
        with watch.window() as first:
            worker.run("block = b'x' * (100 << 20)")
            deadline = time.monotonic() + 30
            while first.rss_mib < 100 and time.monotonic() < deadline:
                time.sleep(0.01)
            worker.run("del block")
        with watch.window() as second:
            pass
    assert second.rss_mib < 100 < first.rss_mib
    assert (first.vram_mib, first.joules, first.joules_from) == (None, None, None)


def test_a_process_that_has_gone_gives_unknowns(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    with Sampler(gone.pid, root=tmp_path) as watch, watch.window() as usage:
        pass
    assert set(vars(usage).values()) == {None}


def test_vram_is_this_process_on_every_card_counted_once(cards):
    cards += [
        SimpleNamespace(compute=[using(7, 1000), using(8, 5000)], graphics=[using(7, 1000)]),
        SimpleNamespace(graphics=[using(7, 200), using(9, None)]),
    ]
    assert [Nvml().vram_mib({pid}) for pid in (7, 9, 10)] == [1200, None, None]


def holding(mib):
    return SimpleNamespace(used=mib * MIB)


@pytest.mark.parametrize(
    ("listed", "after_mib", "expected"),
    [
        (lambda pid: [using(pid, None)], (5900, 2000), (7000, "card")),
        (lambda pid: [using(pid + 1, 5000)], (5900, 2000), (7000, "card")),
        (lambda pid: [using(pid, 4800)], (5900, 2000), (4800, "process")),
        (lambda pid: [], (100, 2000), (2000, "card")),
        (lambda pid: [], (930, 0), (None, None)),
    ],
    ids=["windows", "container", "listed", "another program leaves", "the desktop stirs"],
)
def test_the_rise_since_before_the_start_stands_in_for_a_size_by_process(
    worker, cards, tmp_path, listed, after_mib, expected
):
    cards += [SimpleNamespace(memory=holding(900)), SimpleNamespace(memory=holding(0))]
    before_mib = cards_used_mib()
    cards[0].compute = listed(worker.pid)
    cards[0].memory, cards[1].memory = map(holding, after_mib)
    with Sampler(worker.pid, cards_before_mib=before_mib, root=tmp_path) as watch, watch.window() as usage:
        pass
    assert (usage.vram_mib, usage.vram_from) == expected


def test_nvidia_smi_gives_the_rise_too(worker, tmp_path, monkeypatch):
    def card_holds(mib):
        script = f"#!/bin/sh\ncase $1 in --query-gpu=*) echo {mib};; *) echo '{worker.pid}, [N/A]';; esac"
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    card_holds(500)
    before_mib = cards_used_mib()
    card_holds(4500)
    with Sampler(worker.pid, cards_before_mib=before_mib, root=tmp_path) as watch, watch.window() as usage:
        pass
    assert (usage.vram_mib, usage.vram_from) == (4000, "card")


def test_rapl_counts_packages_and_ram_once_through_a_wrap(tmp_path):
    zones = {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}
    rapl = None
    for joules in (900, 990, 40):
        for number, name in zones.items():
            zone(tmp_path, number, name, joules)
        rapl = rapl or Rapl(tmp_path)
        total = rapl.joules()
    assert total == 2 * 140


def test_power_is_integrated_where_a_card_has_no_energy_counter(cards, monkeypatch):
    cards.append(SimpleNamespace(milliwatts=100_000))
    monkeypatch.setattr(meters, "time", SimpleNamespace(monotonic=iter([10, 12]).__next__))
    nvml = Nvml()
    assert nvml.joules() == 0
    cards[0].milliwatts = 200_000
    assert nvml.joules() == 300


@pytest.mark.parametrize(
    ("has_rapl", "on_gpu", "expected"),
    [(True, True, (80, "cpu+gpu")), (False, True, (50, "gpu")), (False, False, (None, None))],
)
def test_energy_says_what_it_covers(worker, cards, tmp_path, has_rapl, on_gpu, expected):
    cards.append(SimpleNamespace(millijoules=1000, compute=[using(worker.pid, 900)] * on_gpu))
    if has_rapl:
        zone(tmp_path, 0, "package-0", 10)
    with Sampler(worker.pid, root=tmp_path, interval_s=600) as watch, watch.window() as usage:
        cards[0].millijoules += 50_000
        zone(tmp_path, 0, "package-0", 40)
    assert (usage.joules, usage.joules_from) == expected


def test_nvidia_smi_stands_in_for_the_library(worker, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\nprintf '{worker.pid}, 700\\n1, [N/A]\\n{worker.pid}, 50\\n'"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with Sampler(worker.pid, root=tmp_path) as watch, watch.window() as usage:
        pass
    assert usage.vram_mib == 750
    assert smi_vram_mib({1}) is None


def test_drm_counts_each_client_once(tmp_path):
    amd = (
        "drm-client-id:\t4\ndrm-pdev:\t0000:03:00.0\ndrm-memory-vram:\t2048 KiB\ndrm-resident-vram:\t2 MiB\n"
    )
    intel = (
        "drm-client-id:\t4\ndrm-pdev:\t0000:04:00.0\ndrm-resident-local0:\t5 MiB\ndrm-resident-gtt:\t9 MiB\n"
    )
    for folder in ("fd", "fdinfo"):
        (tmp_path / "proc/7" / folder).mkdir(parents=True)
    for number, text in enumerate([amd, amd, intel]):
        (tmp_path / f"proc/7/fd/{number}").symlink_to("/dev/dri/renderD128")
        (tmp_path / f"proc/7/fdinfo/{number}").write_text(text)
    assert (drm_vram_mib(tmp_path, {7}), drm_vram_mib(tmp_path, {8})) == (7, None)
