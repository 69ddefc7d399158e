"""Settings to argv and back, in every dialect, and the real binaries' opinion of the argv."""

import re
import subprocess
from dataclasses import replace
from functools import cache
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from mtptune.check.readers.shell import parse_command
from mtptune.core.errors import InputError
from mtptune.flags.capabilities import Device, from_help, of_dialect
from mtptune.flags.commands.argv import split_flags, without_address
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.reading import read_settings
from mtptune.flags.commands.rendering import render
from mtptune.flags.commands.roles import depends_on, is_about_speed
from mtptune.flags.tables.catalogue import all_flags, canonical
from mtptune.flags.tables.dialects import DIALECTS
from mtptune.flags.tables.settings import KvType, Settings
from mtptune.launch.server.server import Server
from mtptune.model.reader import read_model
from tests.support.gguf_files import write_model

IK, JUNE, OLD, NEW = map(of_dialect, DIALECTS)
PATCHED = replace(NEW, options=NEW.options | {"--cpu-mtp"}, devices=(Device("Vulkan0", ""),))

counts, switches = st.integers(1, 4096), st.booleans()
SPECS = ("none", "mtp", "draft", "ngram", "ngram+mtp", "ngram+draft", "ngram-simple", "suffix", "dflash")
any_settings = st.fixed_dictionaries(
    {"spec": st.sampled_from((None, *SPECS))},
    optional={
        **dict.fromkeys(("threads", "batch_threads", "ctx", "batch", "ubatch", "drafter_threads"), counts),
        **dict.fromkeys(("merge_up_gate", "mlock", "mmap", "repack", "flash_attn", "kv_offload"), switches),
        "slots": st.integers(1, 8),
        "gpu_layers": st.integers(0, 999),
        "cpu_moe": st.just("all") | st.integers(0, 60),
        "mla": st.integers(0, 3),
        "kv_type": st.sampled_from(get_args(KvType)),
        "numa": st.sampled_from(("off", "distribute", "isolate", "numactl", "interleave")),
        "numa_node": st.integers(0, 3),
        **dict.fromkeys(("draft_len", "ngram_match"), st.integers(1, 64)),
        "draft_p_min": st.integers(0, 100).map(lambda percent: percent / 100),
        "drafter_on": st.sampled_from(("gpu", "cpu", "hybrid")),
        "extra": st.sampled_from(("--temp 0.5 --seed -1", "-ot exps=CPU", "--alias 'two words'")),
    },
).map(Settings.from_values)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    shapes = {
        "plain": {},
        "dense": {"arch": "glm4moe", "mtp": 1},
        "moe": {"arch": "glm4moe", "mtp": 2, "experts": 4},
        "recurrent": {"arch": "qwen35", "mtp": 1, "keys": {"ssm.state_size": 64}},
    }
    return {name: read_model(write_model(folder / f"{name}.gguf", **shape)) for name, shape in shapes.items()}


def words(caps, model_info=None, draft=None, **values):
    rendered = render(Settings(**values), caps, model="m", draft=draft, model_info=model_info)
    return " ".join(rendered.command.args[2:])


@pytest.mark.parametrize("caps", [IK, JUNE, OLD, NEW, PATCHED], ids=[*DIALECTS, "cpu-mtp"])
@examples(max_examples=150)
@given(settings=any_settings, kind=st.sampled_from(("plain", "dense", "moe", "recurrent")))
def test_settings_survive_the_trip_to_argv_and_back(models, caps, settings, kind):
    rendered = render(settings, caps, model="a model.gguf", draft="d.gguf", model_info=models[kind])
    parsed = read_settings(parse_command(str(rendered.command)), caps)

    # Whatever is written comes back; the rest is the engine's default, or is reported.
    written = {name: value for name, value in settings.given().items() if rendered.by_setting.get(name)}
    came_back = parsed.settings.given()
    if "--load-mode" in rendered.command.args and settings.mlock and settings.mmap is None:
        written["mmap"] = True
    assert came_back == written
    for name in settings.given().keys() - rendered.by_setting.keys():
        assert any(f"{name}=" in finding.message for finding in rendered.findings)
    assert (parsed.model, parsed.prefix) == ("a model.gguf", ())
    assert all(caps.has(group[0]) for group in split_flags(rendered.command.args, caps))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_only_an_engines_default_is_written_as_nothing(dialect):
    caps = of_dialect(dialect)
    silent = {
        (name, value)
        for name in ("merge_up_gate", "mlock", "mmap", "repack", "flash_attn", "kv_offload")
        for value in (True, False)
        if render(Settings(**{name: value}), caps, model="m").by_setting.get(name) == ()
    }
    defaults = {("merge_up_gate", False), ("mlock", False)}
    if caps.family == "ik":
        defaults |= {("mmap", True), ("repack", False), ("kv_offload", True)}
    assert silent == defaults


@cache
def real_caps(path):
    shown = subprocess.run([path, "--help"], capture_output=True, text=True, check=False)
    return from_help(shown.stdout + shown.stderr)


def accepts(path, args):
    """Both engines stop at --version, after checking every flag before it."""
    result = subprocess.run([path, *args, "--version"], capture_output=True, text=True, check=False)
    return result.returncode == 0 and "version:" in result.stdout + result.stderr


@examples(max_examples=30)
@given(settings=any_settings, kind=st.sampled_from(("plain", "moe", "recurrent")))
def test_the_real_binaries_accept_the_argv(server_path, models, settings, kind):
    rendered = render(settings, real_caps(server_path), model="m", draft="d", model_info=models[kind])
    assert accepts(server_path, rendered.command.args), rendered.command


@pytest.mark.parametrize(
    "values",
    [
        {"spec": "mtp", "drafter_on": "cpu", "mlock": False, "mmap": False},
        {"spec": "ngram+mtp", "kv_type": "q8_0", "flash_attn": True, "repack": True},
        {"spec": "ngram+draft", "drafter_on": "cpu", "drafter_threads": 1},
    ],
    ids=lambda values: values["spec"],
)
def test_the_real_binaries_draft_with_the_argv(request, server_path, mtp_model, tmp_path, values):
    model = mtp_model if "mtp" in values["spec"] else request.getfixturevalue("small_model")
    caps = real_caps(server_path)
    settings = Settings(threads=1, ctx=256, slots=1, draft_len=2, draft_p_min=0, **values)
    known = {"model": str(model), "draft": str(model), "model_info": read_model(model)}
    rendered = render(settings, caps, program=str(server_path), **known)
    with Server(rendered.command, caps, tmp_path / "log") as server:
        prompt = server.client.prompt_tokens([{"role": "user", "content": "Describe a harbour."}])
        answer = server.client.complete(prompt, max_tokens=16, sampling={"temperature": 0})
    assert not rendered.unsupported
    assert answer.accepted > 0


def test_a_shorter_match_starts_ngram_drafts_sooner(server_path, small_model, tmp_path):
    caps, accepted = real_caps(server_path), {}
    counting = " ".join(f"item {letter}," for letter in "abcdefghijklmnopqrstuvwxyz")
    ask = [{"role": "user", "content": f"Repeat this text exactly:\n\n{counting}"}]
    for match in (6, 24):
        settings = Settings(threads=1, ctx=512, slots=1, spec="ngram", draft_len=4, ngram_match=match)
        command = render(settings, caps, program=str(server_path), model=str(small_model)).command
        with Server(command, caps, tmp_path / "log") as server:
            # The answer is begun for it, so that even a small model goes on copying.
            begun = server.client.tokenize("item a, item b,", add_special=False)
            prompt = server.client.prompt_tokens(ask) + begun
            answer = server.client.complete(prompt, max_tokens=32, sampling={"temperature": 0})
        accepted[match] = answer.accepted or 0
    assert accepted[6] > accepted[24]


def test_the_built_in_dialect_agrees_with_the_real_help(server_path):
    caps = real_caps(server_path)
    built_in = of_dialect(caps.dialect)
    known = {word for flag in all_flags() for word in flag.spellings}
    assert caps.options & known == built_in.options
    assert set(caps.spec_types) == set(built_in.spec_types)
    assert not caps.has("--draft-max")
    assert not accepts(server_path, ["--draft-max", "3"])


def help_text(*lines):
    return "\n".join(("-m,    --model FNAME      the model", "-c,    --ctx-size N       the context", *lines))


def test_a_flag_that_is_listed_as_removed_or_only_mentioned_is_absent():
    caps = from_help(
        help_text(
            "--draft, --draft-max N                  the argument has been",
            "                                        removed. use --spec-draft-n-max",
            "--spec-type none,draft-mtp,draft-new    see also",
            "                                        --cpu-mtp elsewhere",
            "-lm,   --load-mode MODE                 how to load",
        ).replace("\n", "\r\n")
    )
    assert caps.dialect == "mainline"
    assert caps.spec_types == ("mtp", "new")
    assert not any(map(caps.has, ("--draft-max", "--spec-draft-n-max", "--cpu-mtp", "--mlock")))


def test_a_build_from_before_flash_attn_took_a_value_gets_the_bare_flag():
    caps = from_help(
        help_text(
            "  -rtr,  --run-time-repack        repack",
            "  -fa,   --flash-attn             enable it",
            "  --spec-type Name [none | mtp | ngram-mod]",
            "  --draft-max, --draft N          the longest draft",
        )
    )
    assert (caps.dialect, caps.spec_types, caps.gpu) == ("ik-june", ("mtp", "ngram-mod"), False)
    assert words(caps, flash_attn=True, gpu_layers=0) == "-ngl 0 -fa"
    assert words(caps, flash_attn=False) == ""


@given(st.text())
def test_other_programs_help_is_refused(text):
    with pytest.raises(InputError):
        from_help(text)


@pytest.mark.parametrize(
    ("caps", "expected"),
    [
        (IK, "--spec-type mtp:n_max=3,p_min=0.0"),
        (JUNE, "--spec-type mtp --draft-max 3 --draft-p-min 0.0"),
        (OLD, "--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0.0"),
        (NEW, "--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0.0"),
    ],
)
def test_each_dialect_spells_mtp_its_own_way(caps, expected):
    assert words(caps, spec="mtp", draft_len=3, draft_p_min=0) == expected


def test_a_draft_file_comes_with_its_type_and_only_with_it():
    assert words(IK, draft="d", spec="draft") == "-md d --spec-type draft"
    assert words(NEW, draft="d", spec="draft") == "-md d --spec-type draft-simple"
    assert words(JUNE, draft="d", spec="draft") == "-md d"
    assert words(OLD, draft="d", spec="ngram") == "--spec-type ngram-mod"
    assert words(OLD, draft="d", spec="none") == ""


@pytest.mark.parametrize(
    ("caps", "expected"),
    [
        (IK, "--spec-type ngram-mod:ngram_size_n=8 --spec-type mtp:n_max=2"),
        (NEW, "--spec-type ngram-mod,draft-mtp --spec-ngram-mod-n-match 8 --spec-draft-n-max 2"),
    ],
)
def test_in_a_chain_the_match_goes_to_the_ngrams_and_the_length_to_the_model(caps, expected):
    assert words(caps, spec="ngram+mtp", draft_len=2, ngram_match=8) == expected


def test_a_short_ngram_draft_lowers_mainlines_minimum_too():
    assert words(NEW, spec="ngram", draft_len=8).endswith("--spec-ngram-mod-n-max 8 --spec-ngram-mod-n-min 8")


@pytest.mark.parametrize(
    ("caps", "kind", "place", "expected"),
    [
        (PATCHED, "recurrent", "cpu", "--cpu-mtp --fit off"),
        (PATCHED, "recurrent", "hybrid", r"--cpu-mtp -ot ^blk\.(4)\.=Vulkan0 --fit off"),
        (NEW, "moe", "cpu", r"-ot ^blk\.(4|5)\.=CPU --fit off"),
        (NEW, "moe", "hybrid", r"-ot ^blk\.(4|5)\.ffn_.*_exps=CPU --fit off"),
        (IK, "recurrent", "cpu", r"-ot ^blk\.(4)\.=CPU --spec-ckpt-mode cpu"),
        (JUNE, "recurrent", "hybrid", "--recurrent-ckpt-mode cpu"),
        (IK, "plain", "cpu", "-ngld 0"),
        (NEW, "plain", "cpu", "-ngld 0 -devd none --fit off"),
        (NEW, "plain", "gpu", "-ngld 999"),
    ],
)
def test_the_drafter_is_placed_with_what_the_build_has(models, caps, kind, place, expected):
    assert words(caps, models[kind], "d", spec="mtp", drafter_on=place).endswith(f"mtp {expected}")


def test_the_composed_override_takes_the_whole_head_and_nothing_else(models):
    model = models["moe"]
    args = render(Settings(spec="mtp", drafter_on="cpu"), IK, model="m", model_info=model).command.args
    pattern = args[args.index("-ot") + 1].removesuffix("=CPU")
    assert [bool(re.search(pattern, t.name)) for t in model.tensors] == [
        *map(model.in_mtp_head, model.tensors)
    ]


def test_drafter_threads_reach_the_drafter():
    assert words(IK, draft="d", spec="draft", drafter_threads=2).endswith("--draft-params -t 2 -tb 2")
    assert words(NEW, draft="d", spec="draft", drafter_threads=2).endswith("-td 2 -tbd 2")


@pytest.mark.parametrize(
    ("caps", "values", "name"),
    [
        (NEW, {"mla": 3}, "mla"),
        (NEW, {"kv_type": "q6_0"}, "kv_type"),
        (OLD, {"spec": "suffix"}, "spec"),
        (IK, {"spec": "mtp+ngram"}, "spec"),
        (IK, {"spec": "draft"}, "spec"),
        (IK, {"spec": "mtp", "drafter_threads": 2}, "drafter_threads"),
        (NEW, {"spec": "mtp", "drafter_on": "cpu"}, "drafter_on"),
        (IK, {"numa": "distribute", "numa_node": 1}, "numa"),
    ],
)
def test_what_a_build_cannot_express_is_reported(caps, values, name):
    rendered = render(Settings(**values), caps, model="m")
    assert rendered.unsupported == (name,)
    assert rendered.findings[0].id == "unsupported-setting"


def test_mainline_is_not_left_to_refit_an_explicit_placement():
    assert words(NEW, gpu_layers=20) == "-ngl 20 --fit off"
    assert words(NEW, gpu_layers=20, extra="--fit on") == "-ngl 20 --fit on"
    assert words(NEW, threads=2) == "-t 2"
    assert words(IK, gpu_layers=20) == "-ngl 20"


def test_numa_prefixes():
    def argv(**values):
        return " ".join(render(Settings(**values), IK, model="m", program="s").command.argv)

    assert argv(numa="interleave") == "numactl --interleave=all s -m m --numa distribute"
    assert argv(numa_node=1) == "numactl --cpunodebind=1 --membind=1 s -m m"
    assert read_settings(parse_command("numactl -N 1 -m1 llama-server -m m"), IK).settings.numa_node == 1
    assert read_settings(parse_command("taskset -c 0-3 llama-server -m m"), IK).prefix == (
        "taskset",
        "-c",
        "0-3",
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_rpc_and_unknown_flags_pass_through_intact(dialect):
    caps = of_dialect(dialect)
    extra = ("--rpc", "a:50052,b:50052", "--brand-new", "-3", "x y", "--newer", "-ctk", "q9_9", "-c", "0")
    parsed = read_settings(Command("s", ("-m", "m", *extra, "-t", "2")), caps)
    assert parsed.settings == Settings(threads=2, extra=extra)
    assert render(parsed.settings, caps, model="m").command.args == ("-m", "m", "-t", "2", *extra)


def test_stage_options_that_no_setting_holds_survive_a_change_of_length():
    command = parse_command("llama-server -m m --spec-type ngram-mod:n_min=2 --spec-type mtp:n_max=3,heads=2")
    changed = read_settings(command, IK).settings.replace(draft_len=5)
    assert words(IK, **changed.given()) == "--spec-type ngram-mod:n_min=2 --spec-type mtp:heads=2,n_max=5"


def test_the_last_of_two_flags_counts():
    command = parse_command("llama-server --threads 2 -t 3 --mmap --no-mmap --ctx_size 64")
    assert read_settings(command, OLD).settings == Settings(threads=3, mmap=False, ctx=64)


def test_flags_are_grouped_with_their_values():
    args = [
        "-fa",
        "-md",
        "d",
        "--seed",
        "-1",
        "--draft-params",
        "-cmoe -t 2",
        "--lora-scaled",
        "a",
        "0.5",
        "-v",
        "x",
    ]
    assert [len(group) for group in split_flags(args, IK)] == [1, 2, 2, 2, 3, 1, 1]
    assert canonical("-ngl") == canonical("--n_gpu_layers")


def test_without_address():
    command = parse_command("llama-server --host 0.0.0.0 -m m --api_key k --port=1 --ssl-key-file f -t 2")
    assert without_address(command).args == ("-m", "m", "-t", "2")


def test_roles():
    assert all(map(is_about_speed, ("-t", "-rtr", "-ot", "--spec-type", "-md", "--mlock")))
    assert {
        is_about_speed(flag) for flag in ("-m", "-c", "-ctk", "-np", "--temp", "-ser", "--rpc", "-v")
    } == {False}
    assert is_about_speed("--brand-new") is None
    assert depends_on("-smgs") == {"--split-mode"}
    assert "--spec-type" in depends_on("--spec-draft-n-max") & depends_on("-md")
    assert depends_on("-t") == frozenset()
