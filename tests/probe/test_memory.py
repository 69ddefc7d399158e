import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.probe.channels import count_channels
from mtptune.probe.dmi import parse_dimm_table
from mtptune.probe.memory import find_modules, with_modules
from mtptune.probe.profile import Cpu, Memory
from tests.support.machines import AVX2, dmidecode_text

XEON = "Intel(R) Xeon(R) CPU E5-2680 v4"
GOLD = "Intel(R) Xeon(R) Gold 6230 CPU"
CORE = "Intel(R) Core(TM) i7-12700K"
FOUR_CHANNELS = dmidecode_text("*DIMM_A1, *DIMM_B1, *DIMM_C1, *DIMM_D1", cpu=XEON)
NUMBERED = "*DIMM1, *DIMM2, *DIMM3, *DIMM4, DIMM5, DIMM6, DIMM7, DIMM8"


def dell(filled, slots):
    return ",".join("*" * (n <= filled) + f"{socket}{n}" for socket in "AB" for n in range(1, slots + 1))


def ids(profile):
    return {finding["id"] for finding in profile["findings"]}


@pytest.mark.parametrize(
    ("slots", "board", "settled", "count"),
    [
        (dell(6, 12), {"system": "Dell PowerEdge R740", "cpu": GOLD, "sockets": 2}, True, 12),
        (dell(6, 12), {"system": "Dell PowerEdge R730", "cpu": XEON, "sockets": 2}, True, 8),
        (dell(6, 12), {"system": "Dell PowerEdge R730"}, False, 8),
        (dell(4, 12), {}, False, 8),
        ("Controller0-DIMM0, *Controller0-DIMM1, Controller1-DIMM0, *Controller1-DIMM1", {}, True, 2),
        ("*Controller0-DIMMA1, *Controller0-DIMMA2, Controller1-DIMMB1, Controller1-DIMMB2", {}, True, 1),
        ("DDR5-A1, *DDR5-A2, DDR5-B1, *DDR5-B2", {"cpu": CORE}, True, 2),
        ("*DIMM A, *DIMM B", {}, True, 2),
        ("*DIMM A, *DIMM B, DIMM C, DIMM D", {"cpu": CORE}, False, 1),
        ("*DIMM_P0_A0, *DIMM_P0_B0, *DIMM_P1_A0, DIMM_P1_B0", {}, True, 3),
        ("*DIMM1|ChannelB, DIMM2|ChannelB, *DIMM3|ChannelA, DIMM4|ChannelA", {}, True, 2),
        ("*DIMM_1A, *DIMM_2A, DIMM_1B, DIMM_2B", {"cpu": "Intel Xeon E3-1230"}, False, 2),
        ("*DIMM1A, DIMM1B, *DIMM2A, DIMM2B, *DIMM3A, DIMM3B", {"cpu": "Intel Xeon X5650"}, True, 3),
        ("*PROC 1 DIMM 1D, *PROC 1 DIMM 2A, PROC 1 DIMM 3E, *PROC 1 DIMM 4B", {}, False, 2),
        ("*A0|Bank0/1, A1|Bank2/3, *A2|Bank4/5, A3|Bank6/7", {}, False, 2),
        ("*A1_DIMM0|A1_BANK0, *A1_DIMM1|A1_BANK1", {}, False, 2),
        ("*DIMM 0|CHANNEL A, *DIMM 0|CHANNEL A", {}, False, 2),
        ("*DIMM_A1, *DIMM_B1, *DIMM_C1, *DIMM_D1", {"cpu": CORE}, False, 2),
        ("*DIMM1, DIMM2, DIMM3, DIMM4", {}, True, 1),
        ("*DIMM 0", {"system": "QEMU Standard PC"}, False, None),
    ],
)
def test_label_conventions(slots, board, settled, count):
    channels = count_channels(parse_dimm_table(dmidecode_text(slots, **board)))
    assert (channels.settled, channels.count) == (settled, count)


def test_slots_of_an_empty_socket_are_not_empty_channels(probe):
    slots = ",".join("*" * (p == 1) + f"P{p}-DIMM{channel}1" for p in (1, 2) for channel in "ABCD")
    assert "empty-channels" not in ids(probe(dimms=dmidecode_text(slots, cpu=XEON)))
    two_cpus = probe(dimms=dmidecode_text(slots, cpu=XEON, sockets=2), sockets=2)
    assert "P2-DIMMA1" in next(f["fix"] for f in two_cpus["findings"] if f["id"] == "empty-channels")


@pytest.mark.parametrize(
    "saved",
    [
        FOUR_CHANNELS.encode(),
        FOUR_CHANNELS.replace(" GB", " GiB").encode(),
        FOUR_CHANNELS.replace("\n", "\r\n").encode("utf-8-sig"),
        FOUR_CHANNELS.replace("\n", "\r\n").encode("utf-16"),
        f"me@box:~$ sudo dmidecode\n[sudo] password for me:\n{FOUR_CHANNELS}me@box:~$ ".encode(),
        f"```\n{FOUR_CHANNELS}```".replace("\t", "\xa0" * 4).replace("\n\n", "\n").encode(),
        (FOUR_CHANNELS * 2).encode(),
        "\n".join(line for line in FOUR_CHANNELS.split("\n") if "Handle" not in line).encode(),
    ],
    ids=["clean", "GiB", "bom-crlf", "utf-16", "prompt", "forum", "twice", "quiet"],
)
def test_a_table_as_people_save_it(cli, tmp_path, saved):
    (tmp_path / "dimms").write_bytes(saved)
    memory = cli("probe", "--no-measure", "--dmidecode", tmp_path / "dimms", "--json").json["memory"]
    assert (memory["dimms"], memory["installed_gib"], memory["peak_gbs"]) == (4, 64, 76.8)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "# dmidecode 3.5\n/sys/firmware/dmi/tables/smbios_entry_point: Permission denied\n",
            "sudo dmidecode",
        ),
        (FOUR_CHANNELS.replace("16 GB", "lots", 1), "line 15: Size cannot be 'lots'"),
        (FOUR_CHANNELS.replace("2400 MT/s", "fast", 1), "line 19: Speed cannot be 'fast'"),
        (FOUR_CHANNELS[: FOUR_CHANNELS.rindex("Size")], "cut off"),
    ],
)
def test_a_bad_table_is_named(cli, tmp_path, text, words):
    (tmp_path / "dimms").write_text(text)
    outcome = cli("probe", "--dmidecode", tmp_path / "dimms")
    assert outcome.code == 2
    assert words in outcome.err


def test_a_table_from_another_machine_is_flagged(probe):
    assert "dimm-table-mismatch" not in ids(probe(dimms=FOUR_CHANNELS))
    assert "dimm-table-mismatch" in ids(probe(dimms=FOUR_CHANNELS, gib=256))
    assert "dimm-table-mismatch" in ids(probe(dimms=FOUR_CHANNELS, model=CORE))


def udev(locators):
    fields = {"SIZE": 16 << 30, "TYPE": "DDR4", "SPEED_MTS": 2400, "SERIAL_NUMBER": "SECRET1"}
    lines = [
        f"E:MEMORY_DEVICE_{index}_{key}={value}"
        for index, locator in enumerate(locators)
        for key, value in (fields | {"LOCATOR": locator}).items()
    ]
    return {"run/udev/data/+dmi:id": "\n".join(lines)}


def test_udev_needs_no_root_and_the_board_decides_the_spelling(probe):
    files = udev(["A1", "A2", "B1", "B2"])
    desktop = probe(files)
    assert desktop["memory"]["channels"] == 2
    assert "SECRET1" not in str(desktop)
    server = probe(files | {"sys/class/dmi/id/product_name": "PowerEdge R630"}, sockets=2)
    assert server["memory"]["channels"] == 4
    assert probe(files, flags=f"{AVX2} hypervisor")["memory"]["channels"] is None


def edac(entries, size_mib=16384):
    files = {}
    for folder, location in entries.items():
        values = {"size": size_mib, "dimm_location": location, "dimm_mem_type": "Registered-DDR4"}
        files |= {f"sys/devices/system/edac/mc/{folder}/{name}": value for name, value in values.items()}
    return files


TWO_CONTROLLERS = {f"mc{mc}/dimm{3 * n}": f"channel {n} slot 0 " for mc in (0, 1) for n in (0, 1)}


def test_edac_settles_numbered_slots(probe):
    table = dmidecode_text(NUMBERED, cpu=XEON)
    assert probe(dimms=table)["memory"]["channels"] is None
    found = probe(edac(TWO_CONTROLLERS), dimms=table)
    assert (found["memory"]["channels"], found["memory"]["peak_gbs"]) == (4, 76.8)
    assert "empty-channels" not in ids(found)


def test_edac_alone_gives_no_speed(probe):
    memory = probe(edac(TWO_CONTROLLERS))["memory"]
    assert [memory[key] for key in ("dimms", "channels", "type", "peak_gbs")] == [4, 4, "DDR4", None]


def test_edac_ranks_are_not_dimms(probe):
    ranks = {f"mc0/rank{2 * row + n}": f"csrow {row} channel {n} " for row in (0, 1) for n in (0, 1)}
    found = probe(edac(ranks), model="AMD EPYC 7302P")
    assert (found["memory"]["dimms"], found["memory"]["channels"]) == (None, 2)
    assert "empty-channels" in ids(found)


@pytest.mark.parametrize(
    "entries",
    [{"mc0/dimm0": "channel 0 slot 0"}, {f"mc0/dimm{n}": f"memory {n}" for n in range(4)}],
    ids=["sees-a-part", "names-no-channel"],
)
def test_edac_that_cannot_tell_settles_nothing(probe, entries):
    assert probe(edac(entries), dimms=dmidecode_text(NUMBERED, cpu=XEON))["memory"]["channels"] is None


WORDS = st.sampled_from(
    ["DIMM", "P1", "CPU0", "Channel", "A", "B", "1", "2", "12", "0", "_", " ", "-", "|", "*"]
)


@given(
    st.lists(st.lists(WORDS, max_size=6).map("".join), min_size=1, max_size=10), st.sampled_from([None, XEON])
)
def test_no_labels_give_more_channels_than_modules(slots, cpu):
    table = parse_dimm_table(dmidecode_text(",".join(slots), cpu=cpu))
    assert (count_channels(table).count or 0) <= len(table.dimms)


@given(st.integers(0, len(FOUR_CHANNELS)), st.integers(0, 80), st.text(max_size=12))
def test_a_damaged_table_invents_no_modules(start, length, noise):
    table = parse_dimm_table(FOUR_CHANNELS[:start] + noise + FOUR_CHANNELS[start + length :])
    memory = with_modules(Memory(), find_modules(table, None, Cpu(), Memory(), None, given=True))
    assert (memory.channels or 0) <= (memory.dimms or 0) <= 4


def test_a_table_cut_between_records_is_pointed_out(probe):
    array = "Physical Memory Array\n\tUse: System Memory\n\tNumber Of Devices: {}\n\n"
    assert "dimm-table-incomplete" in ids(probe(dimms=array.format(8) + FOUR_CHANNELS))
    assert "dimm-table-incomplete" not in ids(probe(dimms=array.format(4) + FOUR_CHANNELS))
