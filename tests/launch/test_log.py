import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mtptune.flags.tables.settings import Settings
from mtptune.launch.logs.diagnose import diagnose, log_findings
from mtptune.launch.logs.effects import effects
from mtptune.launch.logs.facts import read_log
from tests.conftest import SHARED

LOGS = SHARED / "field" / "logs"
CASES = yaml.safe_load((LOGS / "truth.yaml").read_text(encoding="utf-8")) if LOGS.is_dir() else []

DISGUISES = {
    "as posted": lambda line: line,
    "journal": lambda line: f"Jan 05 10:00:01 box llama-server[812]: {line}",
    "compose": lambda line: f"llm-1  | 2026-01-05T10:00:01.123456789Z {line}",
    "colours and crlf": lambda line: f"\x1b[32m{line}\x1b[0m\r",
    "no-break spaces": lambda line: line.replace(" ", "\xa0"),
    "wrapped": lambda line: "\n".join(line[i : i + 120] for i in range(0, len(line), 120)),
}

START = """build: 9300 (0abc123) with cc for x86_64
llama_model_loader: loaded meta data with 30 key-value pairs
print_info: arch = gemma3
load_tensors: CPU_Mapped model buffer size = 100.00 MiB
llama_context: n_ctx = 4096
llama_context: flash_attn = auto
llama_kv_cache: CPU KV buffer size = 32.00 MiB
llama_kv_cache: size = 32.00 MiB (4096 cells, 4 layers, 1/1 seqs), K (f16): 16.00 MiB, V (f16): 16.00 MiB
llama_kv_cache: CPU KV buffer size = 8.00 MiB
llama_kv_cache: size = 8.00 MiB (1024 cells, 22 layers, 1/1 seqs), K (f16): 4.00 MiB, V (f16): 4.00 MiB
sched_reserve: CPU compute buffer size = 50.00 MiB
"""
ANSWER = """main: model loaded
prompt eval time = 10,00 ms / 5 tokens ( 2,00 ms per token, 500,00 tokens per second)
eval time = 100,00 ms / 10 tokens ( 10,00 ms per token, 100,00 tokens per second)
"""


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_field_logs_give_their_facts(case, disguise):
    lines = (LOGS / case["file"]).read_text(encoding="utf-8").split("\n")
    facts = read_log("\n".join(map(DISGUISES[disguise], lines)))
    expected = {name: value for name, value in case["facts"].items() if name != "trap"}
    assert {name: facts[name] for name in expected} == expected
    assert facts["engine"] == case["engine"]


def test_a_real_log_gives_what_was_asked_for(real, ask, engine, mtp_flags):
    with real(*mtp_flags, "-tb", "2", "-b", "256", "-ub", "128", "-fa", "on", "-ctk", "q8_0") as server:
        answer = ask(server)
        server.draft_ms()
    facts = server.facts()
    expected = {
        "engine": engine.caps.family, "outcome": "ok", "failure": None, "runs": 1, "arch": "qwen35",
        "nextn_layers": 1, "threads": 1, "batch_threads": 2, "n_ctx": 1024, "n_ctx_slot": 1024, "slots": 1,
        "n_batch": 256, "n_ubatch": 128, "flash_attn": True, "cache_type_k": "q8_0", "cache_type_v": "f16",
        "speculation": True, "draft_generated": [answer.drafted], "draft_accepted": [answer.accepted],
    }  # fmt: skip
    assert {name: facts[name] for name in expected} == expected
    assert facts["spec_type"].endswith("mtp")
    assert facts["mtp_kv_mib"] > 0
    assert facts["prompt_tps"] == [pytest.approx(answer.prefill_tps, abs=0.01)]


def test_both_caches_of_a_sliding_window_model_count_and_a_drafter_is_kept_apart():
    drafter = START.partition("\n")[2].replace("gemma3", "llama").replace("100.00", "10.00")
    facts = read_log(START + "sched_reserve: CPU compute buffer size = 60.00 MiB\n" + drafter)
    assert (facts["arch"], facts["kv_mib"], facts["draft_kv_mib"], facts["kv_total_mib"]) == (
        "gemma3",
        40,
        40,
        80,
    )
    assert (facts["model_buffers_mib"], facts["draft_buffers_mib"]) == (
        {"CPU_Mapped": 100},
        {"CPU_Mapped": 10},
    )
    assert facts["compute_buffers_mib"] == {"CPU": 110}


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("", None),
        ("Flash Attention was auto, set to enabled", True),
        ("Flash Attention enabled", True),
        ("Flash Attention not supported, set to disabled", False),
    ],
)
def test_automatic_flash_attention_is_unknown_until_resolved(line, state):
    assert read_log(START + line)["flash_attn"] is state


def test_the_trial_loads_of_fitting_are_not_counted():
    first, _, load = START.partition("\n")
    fitting = f"fitting params to device memory\n{load}context size reduced from 9000 to 4096\n"
    facts = read_log(f"{first}\n{fitting}fitting params to free memory took 1 seconds\n{load}")
    assert (facts["kv_total_mib"], facts["ctx_reduced_from"], facts["draft_model"]) == (40, 9000, None)


def test_of_several_starts_the_last_is_read_and_an_earlier_failure_is_told():
    facts = read_log(START + "CUDA error: out of memory\n" + START.replace("4096", "2048") + ANSWER)
    assert (facts["outcome"], facts["n_ctx"], facts["decode_tps"]) == ("ok", 2048, [100])
    assert "earlier-start-failed" in [finding.id for finding in log_findings(facts)]


def test_an_empty_log_states_nothing():
    assert {name: value for name, value in read_log("").items() if value not in (None, [])} == {
        "outcome": "incomplete",
        "runs": 1,
    }


@pytest.mark.parametrize(
    ("text", "returncode", "kind", "code"),
    [
        (
            "ggml_vulkan: Device memory allocation of size 2147483648 failed.",
            1,
            "out_of_memory",
            "gpu_oom_at_load",
        ),
        (ANSWER + "ROCm error: out of memory", -6, "out_of_memory", "gpu_oom_at_prompt"),
        ("model loaded\nCUDA error: out of memory\neval time = 1", -6, "out_of_memory", "cuda_oom_at_prompt"),
        (
            "terminate called after throwing an instance of 'std::bad_alloc'",
            -6,
            "out_of_memory",
            "host_oom_at_load",
        ),
        (START + "........Killed", None, "out_of_memory", "killed"),
        (START, -9, "out_of_memory", "killed"),
        (START, 137, "out_of_memory", "killed"),
        (START, -11, "crash", "segfault"),
        (START, -15, "crash", "signal"),
        (START + "something new went wrong", 3, "load_error", "exit"),
        ("error loading model: unknown model architecture: 'next'", 1, "load_error", "unknown_architecture"),
        (
            "tensor 'a' has invalid ggml type 156\nfailed to load model",
            1,
            "load_error",
            "unknown_tensor_type",
        ),
        ("error loading model: missing tensor 'blk.64.ssm_conv1d.weight'", 1, "load_error", "missing_tensor"),
        ("CUDA error: no kernel image is available for execution", -6, "bad_binary", "gpu_kernel_missing"),
        ("set_mempolicy: Operation not permitted", 1, "load_error", "bad_prefix"),
        (ANSWER + "request exceeds the available context size", None, "context_full", "context_full"),
        (ANSWER + "request exceeds the available context size", -11, "crash", "segfault"),
    ],
)
def test_failures_of_other_back_ends_and_systems(text, returncode, kind, code):
    failure = diagnose(text, returncode)
    assert (failure.kind, failure.code) == (kind, code)


WORDS = [*(START + ANSWER).split("\n"), "CUDA error: out of memory", "Killed", "9" * 5000, "{flag}", "| 1 |"]


@given(
    st.lists(st.sampled_from(WORDS) | st.text(max_size=20)), st.integers(0), st.none() | st.integers(-70, 300)
)
def test_any_text_is_read_and_fails_only_with_a_cause(lines, cut, returncode):
    text = "\n".join(lines)
    text = text[: cut % (len(text) + 1)]
    facts = read_log(text)
    errors = [finding for finding in log_findings(facts) if finding.severity == "error"]
    assert bool(errors) == (facts["outcome"] == "failed")
    assert bool(diagnose(text, returncode)) == bool(errors or returncode)
    assert len(effects(Settings(ctx=4096, ubatch=64, gpu_layers=9, kv_type="f16", spec="mtp"), facts)) == 5
