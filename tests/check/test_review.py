"""Verdicts, reasons and corrected commands."""

import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from mtptune.check.readers.shell import parse_command
from mtptune.check.review import guess_family, review
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.commands.command import Command
from mtptune.flags.setup import Setup
from mtptune.flags.tables.catalogue import all_flags
from mtptune.flags.tables.dialects import DIALECTS
from mtptune.launch.builds.engine import inspect_engine
from mtptune.model.reader import read_model
from mtptune.probe.profile_files import load_profile
from tests.support.gguf_files import write_model

CPU, GPU = load_profile("xeon-e5-2680v4"), load_profile("ddr5-6000-24gb-gpu")


def reviewed(command, caps, *, model=None, profile=None, draft=None, **options):
    return review(command, Setup(caps, model, profile, draft), **options)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return read_model(write_model(tmp_path_factory.mktemp("moe") / "moe.gguf", arch="qwen3moe", experts=4))


def check(flags, dialect="ik", **known):
    return reviewed(parse_command(f"llama-server -m m {flags}"), of_dialect(dialect), **known)


def corrected(result):
    return " ".join(result.command.args[2:])


def verdicts(result):
    return [flag.verdict for flag in result.flags[1:]]


def findings(result):
    return {finding.id: finding for finding in result.findings}


@pytest.mark.parametrize(
    ("flags", "dialect", "expected"),
    [
        ("-fa -t 2", "ik", "-fa on -t 2"),
        ("-fmoe --ctx-size=64", "ik", "--ctx-size 64"),
        ("-mtp --draft-max 2", "ik", "--spec-type mtp:n_max=2"),
        ("--spec-type mtp:n_max=3,p_min=0.5", "ik-june", "--spec-type mtp --draft-max 3 --draft-p-min 0.5"),
        ("--spec-type mtp:n_max=3", "mainline", "--spec-type draft-mtp --spec-draft-n-max 3"),
        ("--spec-type draft-mtp --spec-draft-n-max 4", "ik", "--spec-type mtp:n_max=4"),
        (
            "--spec-type draft-mtp,ngram-mod --spec-ngram-mod-n-match 8",
            "ik",
            "--spec-type ngram-mod:ngram_size_n=8 --spec-type mtp",
        ),
        ("--mlock --no-mmap", "mainline", "--load-mode mlock"),
        ("--load-mode mlock", "ik", "--mlock --no-mmap"),
        ("--load-mode dio", "mainline-9222", "-dio"),
        ("-rtr -no-fa -muge -mla 3", "mainline", "--repack -fa off"),
        ("--no-repack --temperature 1 -ngl all", "ik", "--temp 1 -ngl 999"),
        ("--fit on --fit-target 512", "ik", "--fit --fit-margin 512"),
        ("--fit --lora-scaled a 0.5", "mainline", "--fit on --lora-scaled a:0.5"),
        ("-ctk q6_0 -t many -sm graph", "mainline", "-ctk q8_0"),
        ("--spec-type mtp:nmax=3", "ik", "--spec-type mtp"),
    ],
)
def test_old_and_foreign_spellings_are_translated(flags, dialect, expected):
    result = check(flags, dialect)
    assert corrected(result) == expected
    assert findings(result)["flags-rejected"].severity == "error"
    assert "flags-rejected" not in findings(reviewed(result.command, of_dialect(dialect)))


@pytest.mark.parametrize(
    ("dialect", "verdict", "expected"),
    [
        ("ik", "inert", "-md d --spec-type draft"),
        ("mainline", "inert", "-md d --spec-type draft-simple"),
        ("ik-june", "active", "-md d"),
    ],
)
def test_a_draft_file_without_a_type_is_given_one(dialect, verdict, expected):
    result = check("-md d", dialect)
    assert (verdicts(result), corrected(result)) == ([verdict], expected)
    assert ("drafter-unused" in findings(result)) == (verdict == "inert")
    assert result.asked.args == ("-m", "m", "-md", "d")


def test_an_override_separates_up_and_gate_and_is_corrected(moe):
    result = check("-ngl 99 -ot blk.1.ffn_gate_exps=CUDA0 -ot exps=CPU", model=moe, profile=GPU)
    assert verdicts(result) == ["active", "harmful", "active"]
    assert "In layer 1," in findings(result)["override-splits-fused-experts"].message
    assert "on CPU" in findings(result)["override-sizes"].message
    again = reviewed(result.command, of_dialect("ik"), model=moe, profile=GPU)
    assert "override-splits-fused-experts" not in findings(again)


def test_splitting_up_and_gate_harms_only_where_experts_are_fused(moe):
    for dialect, flags in (("mainline", ""), ("ik", "-no-fmoe")):
        result = check(f"-ot ffn_up_exps=CPU {flags}", dialect, model=moe, profile=GPU)
        assert "override-splits-fused-experts" not in findings(result)


def test_without_the_file_the_remedy_spares_whole_layers():
    result = check(r"-ot 'blk\.[0-3]\.=CUDA0' -ot 'ffn_(up|down)_exps=CPU'")
    assert "override-splits-fused-experts" in findings(result)
    assert result.command.args[3] == r"blk\.(?!(0|1|2|3)\.)\d+\.ffn_(up|gate)_exps=CPU"


def test_rules_that_match_nothing_or_come_too_late_are_inert(moe):
    result = check("-ot exps=CPU -ot blk.1.ffn_down_exps=CUDA0 -ot blk.77=CPU", model=moe, profile=GPU)
    assert (verdicts(result), corrected(result)) == (["active", "inert", "inert"], "-ot exps=CPU")
    assert "first match wins" in result.flags[2].why


def test_patterns_that_are_broken_or_would_backtrack(moe):
    result = check("-ot 'blk.(1=CPU' -ot 'a{1,2}=CPU' -ot '(.*)*(.*)*x=CPU'", model=moe, profile=GPU)
    assert verdicts(result) == ["rejected", "rejected", "active"]


def test_overrides_on_several_gpus_are_warned_of():
    several = check("-ot blk.1.=CUDA0 -ot blk.2.=CUDA1")
    assert "GGML_SCHED_MAX_COPIES=1" in findings(several)["overrides-with-pipeline-copies"].fix
    assert "overrides-with-pipeline-copies" not in findings(check("-ot exps=CPU", profile=GPU))


def test_a_large_micro_batch_on_a_gpu_is_warned_of():
    assert "large-ubatch" in findings(check("-b 4096 -ub 4096", profile=GPU))
    assert "large-ubatch" not in findings(check("-b 4096 -ub 4096", profile=CPU))


def test_ik_is_given_one_slot_for_mtp():
    result = check("--spec-type mtp -np 4")
    assert (verdicts(result), corrected(result)) == (["active", "harmful"], "--spec-type mtp -np 1")


def test_mtp_is_taken_out_for_a_file_without_a_head(moe):
    result = check("--spec-type ngram-mod --spec-type mtp:n_max=2", model=moe)
    assert corrected(result) == "--spec-type ngram-mod"
    assert findings(result)["mtp-unavailable"].severity == "error"


def test_flash_attention_is_turned_on_for_a_quantized_v_cache():
    assert corrected(check("-ctv q8_0 -fa off", "mainline")) == "-ctv q8_0 -fa on"
    assert corrected(check("-ctv q8_0 -no-fa")) == "-ctv q8_0 -fa on"


def test_repack_beside_a_gpu_is_called_harmful(moe):
    assert verdicts(check("-ngl 99 -cmoe -rtr", model=moe, profile=GPU)) == ["active", "active", "harmful"]


def test_threads_are_cut_to_the_cores():
    assert corrected(check("-t 28", profile=CPU)) == "-t 14"
    assert corrected(check("-t 28", profile=CPU, elsewhere=True)) == "-t 28"


def test_inert_default_and_unknown_flags(moe):
    result = check("-t 2 -t 4 -b 2048 -mla 2 -ngl 99 -smgs -ngld 0 --shiny 3", model=moe, profile=CPU)
    assert verdicts(result) == ["inert", "active", "default", "inert", "inert", "inert", "inert", "unknown"]
    assert corrected(result) == "-t 4 -b 2048 --shiny 3"


def test_ik_refuses_a_shortest_draft_above_the_longest():
    result = check("--spec-type ngram-mod --spec-ngram-mod-n-min 48")
    assert corrected(result) == "--spec-type ngram-mod:n_min=48,n_max=48"


def test_none_beside_another_kind_is_dropped():
    assert corrected(check("--spec-type none --spec-type ngram-mod")) == "--spec-type ngram-mod"


def test_a_slip_is_kept_and_named():
    assert "--threads" in findings(check("--thread 4"))["unknown-flag"].fix


def test_rpc_devices_count_as_gpus():
    flags = "--rpc a:1,b:2 -ngl 99 -ts 1,1"
    assert corrected(check(flags, profile=CPU)) == flags


def test_fit_conflicts_with_manual_placement_on_ik(moe):
    assert corrected(check("--fit -cmoe", model=moe, profile=GPU)) == "-cmoe"


def test_cpu_mtp_is_kept_where_listed_and_composed_elsewhere(mtp_model):
    known = {"model": read_model(mtp_model), "profile": GPU}
    command = parse_command("llama-server -m m --spec-type draft-mtp --cpu-mtp")
    caps = of_dialect("mainline")
    assert reviewed(command, caps, **known).command.args[-2:] == ("-ot", r"^blk\.(2)\.=CPU")
    assert reviewed(command, replace(caps, options=caps.options | {"--cpu-mtp"}), **known).command == command


def test_draft_threads_are_moved_to_where_ik_reads_them():
    assert corrected(check("-md d --spec-type draft -td 2")).endswith("--draft-params -t 2 -tb 2")


@pytest.mark.parametrize(
    ("text", "family"),
    [
        ("-rtr", "ik"),
        ("--spec-type mtp:n_max=2", "ik"),
        ("--no-host", "mainline"),
        ("-t 2 --draft-max 2", None),
    ],
)
def test_the_engine_is_guessed_from_the_flags(text, family):
    assert guess_family(parse_command(f"llama-server {text}")) == family


_VALUES = (
    "0", "1", "3", "-1", "0.5", "on", "off", "auto", "all", "none", "q8_0", "q6_0", "graph", "mlock", "dio",
    "x", "", "mtp", "draft", "draft-mtp,ngram-mod", "mtp:n_max=2,heads=1", "ngram-simple", "exps=CPU",
    "up_exps=CUDA0", "²",
)  # fmt: skip
_MAIN = (
    "-t", "-c", "-np", "-ngl", "-ot", "-fa", "-sm", "-ctk", "-ctv", "-md", "--spec-type", "--spec-stage",
    "-mtp", "--draft-max", "--draft-min", "--draft-p-min", "--spec-draft-n-max", "--spec-draft-n-min",
    "--spec-ngram-mod-n-max", "--spec-ngram-size-n", "--mlock", "--no-mmap", "--mmap", "-dio", "--load-mode",
    "-rtr", "--no-repack", "-no-fa", "-fmoe", "-mla", "--fit", "-cmoe", "-ncmoe", "-dev", "-ngld", "-td",
    "--cpu-mtp", "--numa", "-nkvo",
)  # fmt: skip


def commands(flags):
    group = st.tuples(st.sampled_from(flags), st.lists(st.sampled_from(_VALUES), max_size=1))
    args = st.lists(group, max_size=8).map(
        lambda groups: [w for flag, values in groups for w in (flag, *values)]
    )
    return args.map(lambda words: Command("llama-server", ("-m", "m", *words)))


@pytest.mark.parametrize("dialect", DIALECTS)
@given(
    command=commands(_MAIN) | commands([flag.name for flag in all_flags()]),
    profile=st.sampled_from((None, CPU, GPU)),
    has_model=st.booleans(),
)
def test_any_command_gets_a_verdict_per_flag_and_a_correction_that_is_accepted(
    moe, dialect, command, profile, has_model
):
    known = {"model": moe if has_model else None, "profile": profile}
    result = reviewed(command, of_dialect(dialect), **known)
    assert tuple(word for flag in result.flags for word in flag.words) == command.args
    again = reviewed(result.command, of_dialect(dialect), **known)
    assert [flag for flag in again.flags if flag.verdict in ("renamed", "rejected")] == []


@examples(max_examples=30)
@given(command=commands(_MAIN))
def test_the_real_binaries_accept_any_corrected_command(server_path, command):
    result = reviewed(command, inspect_engine(server_path).caps, profile=CPU)
    ran = subprocess.run([server_path, *result.command.args, "--version"], capture_output=True, check=False)
    assert ran.returncode == 0, result.command
