from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.flags.predict.speculation import best_draft_len, break_even_acceptance, speedup, tokens_per_pass
from mtptune.flags.predict.speed import estimate_speed
from mtptune.flags.tables.settings import Settings
from mtptune.probe.profile import Profile
from mtptune.probe.profile_files import save_profile
from tests.support.gguf_files import DENSE_8B, HYBRID_MTP_27B, MOE_30B, write_model
from tests.support.planning import IK, candidate, machine, model

KEYS = {"ceiling_tps", "decode_tps", "tokens_per_pass", "speedup", "cost_per_million"}
DENSE = model(**DENSE_8B)


@pytest.fixture
def estimate(cli):
    def run(options):
        outcome = cli("estimate", *options.split(), "--json")
        assert outcome.code == 0, outcome.err
        assert outcome.json.keys() >= KEYS
        return outcome.json

    return run


@pytest.fixture
def planned(tmp_path):
    """The arguments for a 27B model with an MTP head, on a machine with an 8 GiB card."""
    save_profile(machine(vram_gib=[8]), tmp_path / "box.yaml")
    path = write_model(tmp_path / "model.gguf", **HYBRID_MTP_27B)
    return f"{path} --profile {tmp_path / 'box.yaml'} --engine ik"


def test_4_gb_a_token_at_60_gb_a_second_is_15_tokens(estimate):
    result = estimate("--gb-per-token 4 --bandwidth-gbs 60")
    assert result["ceiling_tps"] == 15 > result["decode_tps"] > 10
    assert result["tokens_per_pass"] is result["speedup"] is result["cost_per_million"] is None


def test_cache_for_a_token(estimate):
    assert estimate("--layers 32 --kv-heads 8 --head-dim 128")["kv_kib_per_token"] == 128


@pytest.mark.parametrize(
    ("acceptance", "tokens", "gain"),
    [(0.3, 1.43, 1.14), (0.5, 1.94, 1.55), (0.7, 2.77, 2.22), (0.9, 4.10, 3.28)],
)
def test_known_gains_of_four_drafts(estimate, acceptance, tokens, gain):
    result = estimate(f"--acceptance {acceptance} --draft-len 4 --overhead 0.25")
    assert (round(result["tokens_per_pass"], 2), round(result["speedup"], 2)) == (tokens, gain)
    assert result["break_even_acceptance"] == pytest.approx(0.2, abs=0.001)


def test_2_an_hour_at_50_tokens_a_second_is_11_11_a_million(estimate):
    assert round(estimate("--tps 50 --hourly-cost 2")["cost_per_million"], 2) == 11.11


def test_energy_and_hardware_beside_a_rented_gpu_and_an_api(estimate):
    own = (
        "--tps 10 --watts 360 --price-per-kwh 0.3 --hardware-price 3153.6 --lifetime-years 2 --busy-share 0.5"
    )
    result = estimate(f"{own} --rented-hourly-cost 1.8 --rented-tps 100 --api-price 0.6")
    expected = {"at_tps": 10, "kwh": 10, "energy": 3, "hardware": 10, "hourly": None, "rented": 5, "api": 0.6}
    assert result["costs"] == pytest.approx(expected)
    assert result["cost_per_million"] == pytest.approx(13)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "nothing to estimate"),
        ("--acceptance 70", "0.7 for 70%"),
        ("--acceptance nan", "--acceptance cannot be"),
        ("--gb-per-token 0 --bandwidth-gbs 60", "--gb-per-token cannot be"),
        ("--tps inf --hourly-cost 1", "--tps cannot be"),
        ("--hourly-cost 2", "needs a speed"),
        ("--tps 5 --price-per-kwh 0.3", "needs --watts"),
        ("--bandwidth-gbs 60", "needs a model"),
        ("--set ctx=512", "need a model"),
    ],
)
def test_bad_figures(cli, options, message):
    outcome = cli("estimate", *options.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


@given(st.floats(0, 1), st.integers(1, 16), st.floats(0.01, 0.99))
def test_speculation_arithmetic(acceptance, length, cost):
    assert tokens_per_pass(acceptance, length) == pytest.approx(sum(acceptance**n for n in range(length + 1)))
    assert speedup(break_even_acceptance(length, length * cost), length, length * cost) == pytest.approx(1)
    best = best_draft_len(acceptance, cost)
    assert speedup(acceptance, best, best * cost) >= max(1, speedup(acceptance, length, length * cost))


def test_drafts_that_cost_more_than_a_pass_never_pay():
    assert (break_even_acceptance(2, 2.5), best_draft_len(1, 1.25)) == (None, 0)


def test_a_model_gets_each_placement(estimate, planned):
    result = estimate(f"{planned} --acceptance 0.8 --hourly-cost 1")
    cpu, split, gpu = result["placements"]
    assert [(each["placement"], each["fits"], each["proposed"]) for each in (cpu, split, gpu)] == [
        ("cpu", True, False),
        ("split", True, True),
        ("gpu", False, False),
    ]
    assert cpu["decode_tps"] < split["decode_tps"] == result["decode_tps"] < gpu["decode_tps"]
    assert (cpu["ceiling_tps"], gpu["ceiling_tps"]) == pytest.approx(
        (60 / result["gb_per_token"], 900 / result["gb_per_token"])
    )
    assert result["cost_per_million"] == pytest.approx(1e6 / 3600 / result["decode_tps"] / result["speedup"])


def test_a_filled_context_is_read_too():
    empty, full = (estimate_speed(candidate(DENSE, Settings(), machine(), IK), filled=n) for n in (0, 8192))
    assert full.gb_per_token - empty.gb_per_token == pytest.approx(8192 * 128 * 1024 / 1e9)


def test_what_slows_the_likely_speed_leaves_the_ceiling():
    base = estimate_speed(candidate(DENSE, Settings(), machine(), IK))
    for slower in (
        estimate_speed(candidate(DENSE, Settings(threads=2), machine(), IK)),
        estimate_speed(candidate(DENSE, Settings(), machine(nodes=2), IK)),
        estimate_speed(candidate(DENSE, Settings(), machine(), replace(IK, isa=()))),
    ):
        assert slower.ceiling_tps == base.ceiling_tps and slower.decode_tps < base.decode_tps


def test_experts_in_ram_are_the_only_part_read_from_it():
    moe = model(**MOE_30B)
    experts = sum(tensor.size_bytes for tensor in moe.tensors if tensor.is_expert) / 16 / 1e9
    speed = estimate_speed(candidate(moe, Settings(cpu_moe="all"), machine(vram_gib=[8]), IK))
    assert 1 / speed.ceiling_tps == pytest.approx(
        experts / 60 + (sum(map(moe.bytes_read, moe.tensors)) / 1e9 - experts) / 900
    )


def test_unknown_bandwidth_gives_no_speed():
    speed = estimate_speed(candidate(DENSE, Settings(), Profile(), IK))
    assert (speed.ceiling_tps, speed.decode_tps) == (None, None) and "unknown" in speed.basis


def test_flags_as_json(cli, planned):
    result = cli("flags", *planned.split(), "--set", "ctx=4096", "--json").json
    assert result.keys() >= {"argv", "env", "settings", "reasons", "memory", "estimate", "findings"}
    assert result["memory"].keys() >= {"weights_mib", "kv_mib", "ram_mib", "vram_mib"}
    assert result["argv"][result["argv"].index("-c") + 1] == "4096"
    assert result["estimate"]["decode_tps"] > 0


def test_both_commands_print_for_people(cli, planned):
    assert "\nllama-server -m " in cli("flags", *planned.split()).out
    text = cli("estimate", *planned.split(), "--watts", 300, "--price-per-kwh", 0.3).out
    assert all(word in text for word in ("Ceiling", "(proposed)", "Break-even", "kWh", "Frees"))


def test_a_models_name_stays_text(cli, planned, tmp_path):
    write_model(tmp_path / "model.gguf", metadata={"general.name": "[red]x\x1b[2J"})
    assert "[red]x\\x1b[2J" in cli("flags", *planned.split()).out


@pytest.mark.parametrize("command", ["flags", "estimate"])
def test_a_wrong_drafter_is_bad_input(cli, planned, tmp_path, command):
    outcome = cli(command, *planned.split(), "--draft", write_model(tmp_path / "draft.gguf", vocab=9000))
    assert (outcome.code, outcome.out) == (2, "") and "vocabulary" in outcome.err
