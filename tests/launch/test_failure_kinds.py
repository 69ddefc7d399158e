"""The kinds of trouble that users report, as far as a launch or its log shows them."""

import os
import shutil
import subprocess

import pytest

from mtptune.core.errors import InputError
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.logs.diagnose import diagnose, log_findings
from mtptune.launch.logs.effects import effect_findings, effects
from mtptune.launch.logs.facts import read_log
from mtptune.launch.logs.failure import ServerError


def findings(text):
    return {finding.id: finding for finding in log_findings(read_log(text))}


def verdicts(found):
    return {effect.setting: effect.in_effect for effect in found}


def failure_of(server):
    with pytest.raises(ServerError) as caught, server:
        pass
    return caught.value.failure


def test_a_drafter_with_another_vocabulary_is_named(real, engine, small_model):
    kind = "draft" if engine.caps.family == "ik" else "draft-simple"
    with real("-md", small_model, "--spec-type", kind) as server:
        pass
    assert "draft-vocabulary" in findings(server.log_text())


def test_mtp_with_two_slots_drafts_or_is_explained(real, ask, engine, mtp_flags):
    server = real(*mtp_flags, "-np", "2")
    if engine.caps.family == "ik":
        assert "-np 1" in failure_of(server).fix
    else:
        with server:
            ask(server)
            assert verdicts(server.effects(Settings(spec="mtp"))) == {"spec": True}


def test_a_dropped_mtp_stage_is_not_in_effect():
    text = "MTP is not supported with parallel slots yet, removing the MTP stage\nmodel loaded"
    assert verdicts(effects(Settings(spec="mtp"), read_log(text))) == {"spec": False}
    assert "spec-not-in-effect" in findings(text)


def test_a_drafter_that_never_drafts_is_not_in_effect(serve, fake, ask):
    with serve(fake("no_drafts", args=("--spec-type", "draft"))) as server:
        assert verdicts(server.effects(Settings(spec="draft"))) == {"spec": None}
        ask(server)
        assert [each.id for each in effect_findings(server.effects(Settings(spec="draft")))] == [
            "spec-not-in-effect"
        ]
        assert verdicts(server.effects(Settings(spec="ngram"))) == {"spec": None}
    assert "drafter-unused" in findings(
        "loading draft model\nno implementations specified for speculative decoding"
    )


def test_acceptance_near_zero_is_a_fault(field_log):
    assert (
        "1 of 633"
        in findings("draft acceptance = 0.00158 ( 1 accepted / 633 generated)")[
            "acceptance-near-zero"
        ].message
    )
    assert "acceptance-near-zero" not in findings(field_log("mainline-mlock-failed-mtp-quiet"))
    assert "few-drafts" in findings(field_log("mainline-hybrid-mtp-two-contexts"))


def test_mtp_on_a_file_without_a_head_is_explained(real, mtp_flags, small_model):
    assert failure_of(real("-m", small_model, *mtp_flags)).code == "mtp_head_missing"


def test_a_failed_mlock_is_not_out_of_memory(field_log):
    text = field_log("mainline-mlock-failed-mtp-quiet")
    assert diagnose(text) is None
    assert "mlock-not-in-effect" in findings(text)
    assert verdicts(effects(Settings(mlock=True), read_log(text))) == {"mlock": False}
    assert verdicts(effects(Settings(mlock=True), read_log("model loaded"))) == {"mlock": None}


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
@pytest.mark.parametrize("enough", [False, True])
def test_mlock_on_a_real_server_follows_the_limit(real, engine, mtp_model, enough):
    size, is_root = mtp_model.stat().st_size, os.geteuid() == 0
    # Root may lock any amount unless it gives that right up.
    prefix = ["setpriv", "--bounding-set=-ipc_lock"] if is_root and not enough else []
    prefix += ["prlimit", f"--memlock={2 * size if enough and not is_root else size // 2}"]
    if not shutil.which(prefix[0]) or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("the limit cannot be set here")
    flags = ["--mlock"] if engine.caps.has("--mlock") else ["--load-mode", "mmap+mlock"]
    with real(*flags, prefix=prefix) as server:
        assert verdicts(server.effects(Settings(mlock=True))) == {"mlock": enough}


def test_out_of_vram_at_load_names_the_first_error(field_log):
    absurd = diagnose(field_log("ik-oom-at-load-two-gpus"), -6)
    assert absurd.kind == "out_of_memory"
    assert "device 0" in absurd.cause and "360,757 MiB" in absurd.cause
    assert "GGML_SCHED_MAX_COPIES=1" in absurd.fix and "ctx" not in absurd.fix
    assert "ubatch" in diagnose(field_log("ik-oom-at-load-sixteen-gpus"), -11).fix


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
def test_a_real_server_out_of_ram_is_explained(real):
    failure = failure_of(real("-c", 1 << 24, prefix=["prlimit", f"--as={4 << 30}"]))
    assert (failure.kind, failure.code) == ("out_of_memory", "host_oom_at_load")


def test_out_of_vram_at_the_first_long_prompt_is_explained(serve, fake, ask):
    with serve(fake("oom_on_long_prompt")) as server:
        ask(server)
        with pytest.raises(ServerError) as caught:
            ask(server, "word " * 2000)
        failure = server.explain(caught.value)
    assert (failure.kind, failure.code) == ("out_of_memory", "cuda_oom_at_prompt")
    assert "Long prompts" in failure.fix


def test_repacking_keeps_a_second_copy(field_log):
    assert "1,513 MiB" in findings(field_log("mainline-cpu-repack"))["repack-second-copy"].message


def test_slots_divide_the_context(real):
    with real("-np", "2", "--no-context-shift") as server:
        assert server.client.context_size() == 512
        with pytest.raises(ServerError) as caught:
            server.client.complete([5] * 600, max_tokens=4, sampling={})
        assert server.explain(caught.value).kind == "context_full"
    assert "each request gets 512" in findings(server.log_text())["slots-share-context"].message


def test_a_context_that_cannot_shift_is_explained(field_log):
    failure = diagnose(field_log("ik-context-shift-abort"))
    assert failure.kind == "context_full"
    assert "-np" in failure.fix


def test_a_quantized_v_cache_without_flash_attention_is_explained(real):
    failure = failure_of(real("-fa", "off", "-ctv", "q8_0"))
    assert failure.code == "quantized_v_needs_flash_attn"
    assert "not the Python package" in failure.fix


def test_flash_attention_that_was_forced_off_is_not_advised(field_log):
    fix = diagnose(field_log("mainline-flash-attn-forced-off")).fix
    assert "-ctv f16" in fix and "-fa on" not in fix


def test_features_that_the_engine_turned_off_are_named(field_log):
    facts = read_log(field_log("ik-cpu-only-build-assert"))
    asked = Settings(threads=64, ctx=8192, gpu_layers=99, repack=True, flash_attn=True, mla=3, kv_type="q8_0")
    off = {finding.id.removesuffix("-not-in-effect") for finding in effect_findings(effects(asked, facts))}
    assert off == {"gpu-layers", "repack", "mla", "kv-type"}
    on_gpus = read_log(field_log("ik-oom-at-first-long-prompt"))
    assert set(verdicts(effects(Settings(gpu_layers=99, mla=3, kv_type="q8_0"), on_gpus)).values()) == {True}


def test_asked_for_beside_in_effect_on_a_real_server(real, engine):
    is_ik = engine.caps.family == "ik"
    own = ("-rtr", "-mla", "2", "-muge") if is_ik else ("--no-repack",)
    asked = Settings(threads=1, ctx=1000, batch=64, ubatch=128, gpu_layers=99, repack=True, flash_attn=False)
    with real("-c", "1000", "-b", "64", "-ub", "128", "-fa", "off", "-ngl", "99", *own) as server:
        assert verdicts(server.effects(asked)) == {
            "threads": True, "ctx": True, "batch": True, "ubatch": False,
            "gpu_layers": engine.caps.gpu, "repack": is_ik and not engine.caps.gpu, "flash_attn": True,
        }  # fmt: skip
        if is_ik:
            assert set(verdicts(server.effects(Settings(mla=2, merge_up_gate=True))).values()) == {False}


@pytest.mark.parametrize(
    "args", [("-fmoe",), ("--draft-max", "3"), ("-fa", "--metrics"), ("-ot", "a=NOWHERE")]
)
def test_a_flag_that_the_build_rejects_is_named(real, args):
    server = real(*args)
    assert failure_of(server).kind == "rejected_flag"
    assert server.facts()["flag"] == args[0]


@pytest.mark.parametrize("args", [("-t", "many"), ("--spec-type", "unheard-of"), ("-ctk", "q3_0")])
def test_a_value_that_the_build_rejects_is_explained(real, args):
    assert failure_of(real(*args)).kind == "rejected_flag"


def test_a_bare_flag_is_blamed_and_not_the_word_it_swallowed(field_log):
    failure = diagnose(field_log("mainline-bare-flash-attn-flag"), 1)
    assert failure.cause.startswith("The engine rejected --flash-attn")
    assert "-fa on" in failure.fix


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("kill -ILL $$", "SIGILL"),
        ("kill -SEGV $$", "SIGSEGV"),
        ("echo 'x: symbol lookup error: x: undefined symbol: llama_init'; exit 127", "LD_LIBRARY_PATH"),
        ("echo 'x: error while loading shared libraries: libcudart.so.12'; exit 127", "libcudart.so.12"),
    ],
)
def test_a_binary_that_does_not_suit_the_machine_is_explained(tmp_path, script, named):
    path = tmp_path / "llama-server"
    path.write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
    path.chmod(0o755)
    with pytest.raises(InputError, match=named):
        inspect_engine(path)


def test_a_quiet_log_means_unknown(field_log):
    text = field_log("mainline-mlock-failed-mtp-quiet")
    asked = Settings(gpu_layers=99, repack=True, flash_attn=True, kv_type="f16", ctx=264960)
    assert set(verdicts(effects(asked, read_log(text))).values()) == {None}
    assert "-lv 4" in findings(text)["log-too-quiet"].fix


def test_errors_that_the_engine_got_past_are_no_failure():
    pinned = "ggml_cuda_host_malloc: failed to allocate 9000.00 MiB of pinned memory: out of memory"
    retried = "cudaMalloc failed: out of memory\ncompute buffer allocation failed, retrying without pipeline"
    assert diagnose(pinned) is diagnose(retried) is diagnose("error loading model\nmodel loaded") is None


def test_our_own_launch_is_not_quiet(real):
    with real() as server:
        assert server.facts()["kv_mib"] > 0
        assert "log-too-quiet" not in findings(server.log_text())
