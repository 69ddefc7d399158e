"""What a saved log says of real use, and of slowdowns that raise no error."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.flags.commands.command import Command
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.logs.usage import Usage
from mtptune.launch.server.server import Server

START = "build: 9000 (abc)\nsrv: loading model '/m/{}.gguf'\nprint_info: arch = llama\nmain: model loaded\n"
ON_GPU = (
    "ggml_cuda_init: found 1 CUDA devices:\nload_tensors: offloaded {}/33 layers to GPU\n"
    "load_tensors: CUDA0 model buffer size = 4000.00 MiB\nllama_context: n_ctx = 4096\n"
    "llama_context: flash_attn = enabled\n"
)
CACHE = "llama_kv_cache: size = 10.00 MiB, K ({}): 5.00 MiB, V ({}): 5.00 MiB\ngraph splits = {}\n"


def request(task, total, read, *, slot=0, drafts=None, ms=1000):
    head = f"slot print_timing: id  {slot} | task {task} |"
    return (
        f"{head} prompt eval time = 100.00 ms / {read} tokens (1.00 ms per token, 1.00 tokens per second)\n"
        f"{head}        eval time = {ms}.00 ms / 100 tokens (1.00 ms per token, 1.00 tokens per second)\n"
        + (
            f"{head} draft acceptance = 0.5 ( {drafts[0]} accepted / {drafts[1]} generated)\n"
            if drafts
            else ""
        )
        + f"slot release: id  {slot} | task {task} | stop processing: n_tokens = {total + 99}\n"
    )


@pytest.fixture
def check(cli, tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "server.log").write_text(text, encoding)
        return cli("check", "--log", tmp_path / "server.log", "--json").json

    return run


def warnings(data):
    return {
        finding["id"]: finding["message"] for finding in data["findings"] if finding["severity"] != "note"
    }


PREFIXES = {
    "plain": lambda line: line,
    "journal": lambda line: f"Dec 29 10:00:00 box llama-server[812]: {line}",
    "compose": lambda line: f"llama-1  | 2026-12-29T10:00:00.000000000Z {line}",
    "router": lambda line: f"[53409] {line}",
    "docker file": lambda line: json.dumps({"log": line + "\n", "stream": "stderr"}),
    "journal as JSON": lambda line: json.dumps({"_PID": "812", "MESSAGE": line}),
}


@pytest.mark.parametrize("prefix", PREFIXES)
def test_use_is_summed_by_model_and_depth_under_any_prefix(check, prefix):
    text = START.format("a") + request(0, 1000, 1000) + request(1, 10_000, 2500, ms=2000, drafts=(30, 120))
    text += START.format("b") + request(0, 500, 500)
    first, second = check("\n".join(map(PREFIXES[prefix], text.splitlines())))["usage"]
    assert (first["model"], first["requests"], second["model"], second["requests"]) == (
        "a.gguf",
        2,
        "b.gguf",
        1,
    )
    figures = [
        [band[key] for key in ("depth_from", "decode_tps", "cache_reuse", "acceptance")]
        for band in first["by_depth"]
    ]
    assert figures == [[0, 100, 0, None], [8192, 50, 0.75, 0.25]]


TURNS = [(task, 5000 + 300 * task) for task in range(5)]
SLOWDOWNS = [
    (
        "no-gpu-in-use",
        "W failed to fit params: was unable to fit model into system memory\n",
        "system memory",
    ),
    ("gpu-layers-not-in-effect", "warning: no usable GPU found\n", "no usable GPU"),
    ("layers-on-cpu", ON_GPU.format(20), "offloaded 20/33"),
    ("attention-on-cpu", ON_GPU.format(33) + CACHE.format("q8_0", "q4_0", 66), "graph splits = 66"),
    ("attention-on-cpu", ON_GPU.format(33) + "llama_kv_cache: CPU KV buffer size = 512.00 MiB\n", "CPU KV"),
    ("prompt-reread", "".join(request(task, size, size) for task, size in TURNS), "6200 tokens"),
    (
        "prompt-reread",
        "slot update_slots: id 0 | task 1 | forcing full prompt re-processing\n",
        "forcing full",
    ),
    ("mtp-unused", "llama.nextn_predict_layers u32 = 1\n" + request(0, 10, 10), "nextn_predict_layers"),
    ("acceptance-near-zero", request(0, 10, 10, drafts=(0, 400)), "0 accepted"),
    (
        "slot-accepts-nothing",
        request(0, 9, 9, drafts=(200, 400)) + request(1, 9, 9, slot=1, drafts=(0, 400)),
        "id 1",
    ),
    (
        "prompt-cache-growth",
        " - cache state: 1 prompts, 20000.0 MiB (limits: 8192.000 MiB, 0 tokens)\n",
        "20000",
    ),
    (
        "checkpoint-growth",
        "created context checkpoint 3 of 32 (pos_min = 1, size = 600.000 MiB)\n",
        "3 of 32",
    ),
]


@pytest.mark.parametrize(("name", "lines", "quote"), SLOWDOWNS, ids=[row[0] for row in SLOWDOWNS])
def test_a_slowdown_is_named_with_its_line(check, name, lines, quote):
    assert quote in warnings(check(START.format("a") + lines))[name].partition("The log says")[2]


def test_a_healthy_log_has_no_warning(check):
    turns = "".join(request(task, size, 300, drafts=(100, 200)) for task, size in TURNS)
    assert not warnings(
        check(START.format("a") + ON_GPU.format(33) + CACHE.format("q8_0", "q8_0", 2) + turns)
    )


def test_a_long_log_keeps_its_last_start_and_counts_every_request(check):
    filler = "srv  update_slots: all slots are idle" + " " * 1000 + "\n"
    text = START.format("old") + request(0, 9, 9) + filler * 3000 + START.format("new") + ON_GPU.format(20)
    data = check(text + (request(1, 9, 9) + filler * 1000) * 12, "utf-16")
    assert [use["requests"] for use in data["usage"]] == [1, 12] and "layers-on-cpu" in warnings(data)


@given(st.lists(st.sampled_from("".join(row[1] for row in SLOWDOWNS).split(" ")), max_size=60))
def test_any_words_of_a_log_give_sound_figures(words):
    usage = Usage()
    usage.feed(" ".join(words))
    usage.finish()
    assert all(0 <= (use["cache_reuse"] or 0) <= 1 for use in usage.to_json())


def test_a_real_log_gives_the_counts_that_the_server_answered_with(cli, server_path, mtp_model, tmp_path):
    engine, log = inspect_engine(server_path), tmp_path / "real.log"
    with Server(Command(str(server_path), ("-m", str(mtp_model), "-c", "1024")), engine.caps, log) as server:
        tokens = server.client.prompt_tokens([{"role": "user", "content": "the sea " * 40}])
        for _ in range(2):
            server.client.complete(tokens, max_tokens=16, sampling={"ignore_eos": True}, stall_s=60)
    (use,) = cli("check", "--log", log, "--json").json["usage"]
    assert (use["model"], use["requests"], use["cache_reuse"]) == (mtp_model.name, 2, 0)
