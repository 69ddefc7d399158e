"""Which file, which cache type and how much context."""

import json
import shutil
import subprocess
from collections import namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import InputError
from mtptune.probe.profile_files import save_profile
from mtptune.sweep.quality import perplexity, probabilities
from mtptune.sweep.quality.probabilities import divergence
from tests.support.blank_models import LLAMA, write_blank
from tests.support.planning import machine


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m").mkdir()
    for quant in ("Q2_K", "Q4_K", "Q8_0", "F16", "IQ4_KS"):
        write_blank(tmp_path / f"m/model-{quant}.gguf", **LLAMA | {"quant": quant, "vocab": 3200})
    return tmp_path / "m"


@pytest.fixture
def choose(cli, folder, tmp_path):
    def run(*args, ram_gib=12, engine="mainline", **more):
        save_profile(machine(ram_gib=ram_gib, **more), tmp_path / "machine.yaml")
        return cli("choose", folder, "--engine", engine, "--profile", tmp_path / "machine.yaml", *args)

    return run


def by_file(answer):
    return {(one["quant"], one["kv_type"]): one for one in answer["candidates"]}


def test_the_table_says_what_fits_and_what_the_build_cannot_load(choose):
    answer = choose("--json").json
    rows = by_file(answer)
    assert len(rows) == 15 and rows["F16", "f16"]["fits"] is False
    assert not rows["IQ4_KS", "f16"]["loads"] and "ik_llama.cpp" in rows["IQ4_KS", "f16"]["obstacle"]
    assert (
        rows["Q4_K", "q4_0"]["max_ctx"] > rows["Q4_K", "f16"]["max_ctx"] > rows["Q8_0", "f16"]["max_ctx"] > 0
    )
    assert {one["decode_from"] for one in rows.values() if one["fits"]} == {"estimated"}
    assert {one["kld"] for one in rows.values()} == {None}
    assert (answer["pick"]["quant"], answer["pick"]["kv_type"]) == ("Q4_K", "f16")
    assert by_file(choose("--json", engine="ik").json)["IQ4_KS", "f16"]["loads"]


def test_the_largest_context_fits_and_a_larger_one_does_not(cli, choose, folder, tmp_path):
    largest = by_file(choose("--json").json)["Q8_0", "f16"]["max_ctx"]
    plan = (
        "flags",
        folder / "model-Q8_0.gguf",
        "--engine",
        "mainline",
        "--profile",
        tmp_path / "machine.yaml",
    )
    fits = [
        cli(*plan, "--json", f"--set=ctx={ctx}").json["memory"]["fits"]
        for ctx in (largest, int(largest * 1.15))
    ]
    assert fits == [True, False]


def test_a_quantised_cache_is_picked_only_where_the_depth_needs_it(choose):
    assert choose("--json", "--depth", "64k").json["pick"]["kv_type"] == "q8_0"
    nothing = choose("--json", ram_gib=1)
    assert (nothing.code, nothing.json["pick"]) == (1, None)


def test_a_damaged_file_does_not_hide_the_others(choose, folder):
    (folder / "torn.gguf").write_bytes(b"GGUF")
    outcome = choose()
    assert outcome.code == 0 and "torn.gguf" in outcome.out.replace("\n", "") and "Take Q4_K" in outcome.out


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("--depth", "1m"), "no room"),
        (("--depth", "4k,8k"), "one depth"),
        (("--measure",), "Only this machine"),
        (("--max-kld", "-1"), "0 or more"),
        (("--cache-types", "q9"), "q9"),
    ],
)
def test_bad_input_gets_one_message(choose, args, words):
    outcome = choose(*args)
    assert outcome.code == 2 and words in outcome.err


def test_too_little_disk_space_is_refused_with_the_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1 << 30))
    perplexity.check_room(tmp_path / "new", 128_000)
    with pytest.raises(InputError, match=r"1\.5 GiB.*1\.0 GiB free"):
        perplexity.check_room(tmp_path / "new", 262_144)


@given(st.floats(0, 20), st.floats(0, 100), st.text(max_size=30))
def test_the_tools_figures_are_read_whatever_surrounds_them(kld, same, noise):
    loss = perplexity.read_loss(
        f"{noise}\nMean    KLD: {kld:10.6f} ± {0.1:10.6f}\nSame top p: {same:6.3f} ± 0.500 %\n"
    )
    assert (loss.kld, loss.same_top_token) == pytest.approx((kld, same / 100), abs=1e-5)
    assert perplexity.read_loss(noise) is None


def test_divergence_is_that_of_the_textbook():
    assert divergence({1: -0.6931, 2: -0.6931}, {1: 2.1972, 2: 0}) == pytest.approx(0.5108, abs=1e-3)


@pytest.fixture(scope="session")
def two_files(small_model, portable_path, tmp_path_factory):
    rough = tmp_path_factory.mktemp("quants") / "small-Q4_0.gguf"
    quantize = [portable_path.with_name("llama-quantize"), "--allow-requantize", small_model, rough, "Q4_0"]
    subprocess.run(quantize, check=True, capture_output=True)
    return small_model, rough


@pytest.mark.parametrize("has_tool", [True, False])
def test_measured_quality_gates_the_pick(cli, server_path, two_files, tmp_path, monkeypatch, has_tool):
    if has_tool and not perplexity.tool_beside(server_path):
        pytest.skip("llama-perplexity is not built")
    monkeypatch.setattr(perplexity, "CHUNKS", 1)
    monkeypatch.setattr(probabilities, "CHUNKS", 1)
    monkeypatch.setattr(probabilities, "CHUNK_TOKENS", 64)
    monkeypatch.setattr("mtptune.choose.measure.ROUNDS", 1)
    monkeypatch.setattr(perplexity, "TOOL", perplexity.TOOL if has_tool else "absent")
    ask = (
        "choose",
        *two_files,
        "--engine",
        server_path,
        "--depth",
        0,
        "--cache-types",
        "f16",
        "-o",
        tmp_path,
    )
    answer = cli(*ask, "--max-kld", 0.01, "--json").json
    precise, rough = answer["candidates"]
    assert precise["is_reference"] and answer["pick"]["model"] == precise["model"]
    assert 0.03 < rough["kld"] < 1 and 0.4 < rough["same_top_token"] < 1 and rough["kld_error"] > 0
    assert rough["quality_from"] == ("llama-perplexity" if has_tool else "server")
    assert rough["decode_from"] == "measured" and "<svg" in (tmp_path / "choose.svg").read_text()
    assert not list(tmp_path.glob("quality/reference-*"))
    assert cli(*ask, "--max-kld", 0.01, "--json").json["candidates"] == answer["candidates"]


def test_a_sweep_may_use_only_the_caches_that_pass(cli, server_path, small_model, tmp_path, monkeypatch):
    if not perplexity.tool_beside(server_path):
        pytest.skip("llama-perplexity is not built")
    monkeypatch.setattr(perplexity, "CHUNKS", 1)
    monkeypatch.setattr(
        "mtptune.sweep.jobs.prepare_sweep.cache_pairs", lambda _: [("q8_0", "q8_0"), ("q4_0", "q4_0")]
    )
    quick = (
        "--tokens",
        8,
        "--workload",
        "prose",
        "--set",
        "ctx=1024",
        "--set",
        "spec=none",
        "--budget",
        "10s",
    )
    result = cli(
        "sweep", small_model, "--engine", server_path, "--max-kld", 0.02, *quick, "-o", tmp_path, "--json"
    )
    assert [(one["k_type"], one["passes"]) for one in result.json["cache_losses"]] == [
        ("q8_0", True),
        ("q4_0", False),
    ]
    assert "caches-refused" in [finding["id"] for finding in result.json["findings"]]
    assert "q4_0" not in (tmp_path / "samples.jsonl").read_text()
    assert json.loads((tmp_path / "run.json").read_text())["cache_losses"] == result.json["cache_losses"]
