"""Every capture of a real machine gives its labelled answers, through the command line."""

import tarfile

import pytest
import yaml

from mtptune.probe.cpulist import parse_list
from tests.conftest import SHARED

HARDWARE = SHARED / "hardware"
TRUTH = yaml.safe_load((HARDWARE / "truth.yaml").read_text()) if HARDWARE.is_dir() else {}

# The label says one socket. The text lists two populated ones, the second "Idle", and the
# seven channels of the same label need both.
CORRECTED_SOCKETS = {"dmidecode/dell-r720-14-dimms.txt": 2}


def captures(*folders):
    return pytest.mark.parametrize("name", [name for name in TRUTH if name.startswith(folders)])


@captures("sysfs")
def test_snapshot(cli, tmp_path, name):
    truth = TRUTH[name]
    with tarfile.open(HARDWARE / name) as archive:
        members = [member for member in archive if not member.linkname.startswith("/")]
        archive.extractall(tmp_path / "copy", members, filter="fully_trusted")
    saved = tmp_path / "profile.yaml"
    found = cli("probe", "--root", tmp_path / "copy" / truth["root"], "--json", "-o", saved).json
    cpu, nodes = found["cpu"], found["numa"]

    keys = {"sockets", "cores", "threads", "performance_cores", "efficiency_cores", "l3_groups"} & set(truth)
    assert {key: cpu[key] for key in keys} == {key: truth[key] for key in keys}
    assert cpu["model"] == truth["cpu"] or (truth.get("partial") and cpu["model"] is None)
    assert (len(nodes) or None) == truth["numa_nodes"]
    assert sum(bool(node["cpus"]) for node in nodes) == truth.get("numa_nodes_with_cpus", len(nodes))
    assert bool(cpu["virtual"]) == truth.get("virtual", False)
    assert cpu["quota"] == truth.get("cpu_quota")
    assert cpu["usable_threads"] == int(
        truth.get("allowed_threads") or truth.get("cpu_quota") or cpu["threads"]
    )
    for key in ("allowed_cpus", "allowed_nodes"):
        assert set(cpu[key] or ()) == parse_list(truth.get(key, ""))
    assert found["memory"]["read_gbs"] is None, "this machine's bandwidth is not that machine's"
    assert any(gpu["unified"] for gpu in found["gpus"]) == ("GB10" in (truth["cpu"] or ""))
    assert cli("profiles", "show", saved, "--json").json == found
    assert f"{truth['threads']} threads" in cli("profiles", "show", saved).out


@captures("dmidecode", "udev")
def test_dimm_table(cli, tmp_path, name):
    truth = TRUTH[name]
    memory = cli("probe", "--no-measure", "--dmidecode", HARDWARE / name, "--json").json["memory"]
    for key in ("slots", "dimms", "type", "type_likely", "speed_mts", "speed_likely_mts", "channels_likely"):
        assert memory[key] == truth.get(key), key
    assert memory["installed_gib"] == truth["total_gib"]
    assert memory["channels_reason"]
    if truth["channels"] == "ambiguous":
        assert memory["channels"] is memory["peak_gbs"] is None
    else:
        bits = truth.get("channel_bits", 64)
        peak = truth["channels"] * bits / 8 * truth["speed_mts"] / 1000
        assert (memory["channels"], memory["channel_bits"]) == (truth["channels"], bits)
        assert memory["peak_gbs"] == (None if "speed_likely_mts" in truth else pytest.approx(peak))
    if "sockets" in truth:
        cpu = cli("probe", "--root", tmp_path, "--dmidecode", HARDWARE / name, "--json").json["cpu"]
        assert cpu["sockets"] == CORRECTED_SOCKETS.get(name, truth["sockets"])


@captures("gpu")
def test_gpu_report(cli, name):
    truth = TRUTH[name]
    gpus = cli("probe", "--no-measure", "--nvidia-smi", HARDWARE / name, "--json").json["gpus"]
    expected = [
        (gpu["name"], gpu["total_mib"], gpu["free_mib"])
        if "total_mib" in gpu
        else (gpu["name"], gpu["total_bytes"] >> 20, (gpu["total_bytes"] - gpu["used_bytes"]) >> 20)
        for gpu in truth["gpus"]
    ]
    assert [(gpu["name"], gpu["vram_mib"], gpu["free_mib"]) for gpu in gpus] == expected
    assert {(gpu["driver"], gpu["unified"]) for gpu in gpus} == {(truth["driver"], False)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("asrock-romed8-half-filled", {"empty-channels"}),
        ("asus-b450-two-on-one-channel", {"empty-channels"}),
        ("gigabyte-b450m-one-stick", {"empty-channels"}),
        ("supermicro-x10dri-6-dimms", {"empty-channels"}),
        ("dell-r720-14-dimms", {"empty-channels"}),
        ("huanan-x99-f8-mixed", {"empty-channels", "unbalanced-channels", "memory-below-rated-speed"}),
        ("asrock-x670e-4-dimms", {"memory-below-rated-speed"}),
        ("asus-x470-half-speed", {"memory-speed-uncertain"}),
        ("hp-z440-four-adjacent", {"channels-uncertain", "empty-channels"}),
        ("hp-dl380-gen9", {"channels-uncertain"}),
        ("supermicro-epyc-7452-2s", set()),
        ("asrock-z790-2-dimms", set()),
        ("thinkpad-x1-lpddr5", set()),
        ("vm-vmware", set()),
    ],
)
def test_memory_findings(cli, shared, tmp_path, name, expected):
    table = shared / "hardware" / "dmidecode" / f"{name}.txt"
    findings = cli("probe", "--root", tmp_path, "--dmidecode", table, "--json").json["findings"]
    assert {finding["id"] for finding in findings} - {"no-system-files"} == expected
