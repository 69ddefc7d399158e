import os
import struct
import subprocess
import tracemalloc

import gguf
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtptune.core.errors import InputError
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.propose.proposal import propose
from mtptune.flags.setup import Setup
from mtptune.model.reader import read_model
from tests.support.gguf_files import (
    DENSE_70B,
    HYBRID_MTP_27B,
    MLA_16B,
    encode_text,
    model_parts,
    write_gguf,
    write_model,
    write_split,
)
from tests.support.planning import machine

reuses_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_agrees_with_the_gguf_package(mtp_model):
    ours, theirs = read_model(mtp_model), gguf.GGUFReader(mtp_model)
    assert [(t.name, t.type_name, t.shape, t.size_bytes) for t in ours.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.n_bytes) for t in theirs.tensors
    ]
    expected = {key: field.contents() for key, field in theirs.fields.items() if key.startswith("qwen35.")}
    assert expected == {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in ours.metadata.items()
        if key.startswith("qwen35.")
    }
    assert (ours.n_layers, ours.mtp_layers, ours.has_mtp, ours.is_recurrent) == (2, (2,), True, True)


def test_a_published_model(small_model):
    model = read_model(small_model)
    assert (model.arch, model.quant, model.n_layers, model.n_vocab) == ("llama", "Q8_0", 30, 49152)
    assert b"<|im_end|>" in model.tokens


@pytest.mark.parametrize(
    ("shape", "traits"),
    [
        ({}, ["dense"]),
        (MLA_16B, ["MoE", "MLA"]),
        (HYBRID_MTP_27B, ["dense", "recurrent layers", "MTP head"]),
        ({"arch": "gemma3", "keys": {"attention.sliding_window": 1024}}, ["dense", "sliding window"]),
    ],
)
def test_kinds_of_model(path, shape, traits):
    assert read_model(write_model(path, **shape)).traits == traits


def test_a_token_reads_the_active_weights_once(path):
    def per_token(**shape):
        model = read_model(write_model(path, quant="F16", **shape))
        return sum(model.bytes_read(tensor) for tensor in model.tensors if not model.in_mtp_head(tensor))

    attention, ffn, norms, table = 2 * 256 * (256 + 128), 3 * 256 * 512, 5 * 256 * 4, 256 * 320
    dense = 2 * (4 * (attention + ffn) + table) + norms
    assert per_token() == per_token(tied=True) == per_token(mtp=1) == dense
    assert per_token(experts=16, used=2) == dense + 2 * 4 * ffn


def test_a_file_with_only_a_head_is_a_drafter(path):
    metadata, tensors = model_parts(arch="qwen35", mtp=1)
    head = read_model(write_gguf(path, metadata, [t for t in tensors if t[0].startswith("blk.4.")]))
    assert (head.is_mtp_drafter, head.has_mtp) == (True, False)
    assert read_model(write_model(path, arch="gemma4-assistant")).is_mtp_drafter


@pytest.mark.parametrize(
    ("quant", "row_bytes", "engines"),
    [
        ("Q4_K", 144, {"ik", "mainline"}),
        ("IQ3_KS", 104, {"ik"}),
        ("IQ2_K_R4", 76, {"ik"}),
        ("TQ1_0", 54, {"mainline"}),
    ],
)
def test_each_engines_types(path, quant, row_bytes, engines):
    model = read_model(write_model(path, quant=quant))
    assert (model.quant, model.engines, model.tensors[0].size_bytes) == (quant, engines, 320 * row_bytes)


@pytest.mark.parametrize("quant", ["IQ4_KS", "IQ2_K_R4", "Q6_0"])
def test_files_that_ik_quantised(ik_path, mtp_model, path, quant):
    tool = ik_path.with_name("llama-quantize")
    if not tool.exists():
        pytest.skip("llama-quantize was not built")
    rules = ["--allow-requantize", "--ignore-imatrix-rules"]
    subprocess.run([tool, *rules, mtp_model, path, quant, "1"], check=True, capture_output=True)
    model = read_model(path)
    assert quant in model.type_bytes and model.engines == {"ik"}
    with path.open("r+b") as file:  # the sizes account for the file to its last padding
        file.truncate(model.size_bytes - 32)
    with pytest.raises(InputError, match="truncated"):
        read_model(path)


def test_an_unknown_type_is_sized_by_its_offsets(path):
    metadata, tensors = model_parts()
    model = read_model(write_gguf(path, metadata, [("blk.0.new.weight", (256, 4), 777, 640), *tensors]))
    assert (model.tensors[0].type_name, model.tensors[0].size_bytes, model.engines) == (
        "TYPE_777",
        640,
        set(),
    )


def test_split_model(tmp_path, path):
    shards = write_split(tmp_path, 3)
    split, whole = read_model(shards[0]), read_model(write_model(path))
    assert set(split.tensors) == set(whole.tensors)
    assert split.size_bytes == sum(shard.stat().st_size for shard in shards)
    with pytest.raises(InputError, match=shards[0].name):
        read_model(shards[1])
    shards[2].unlink()
    with pytest.raises(InputError, match=f"missing {shards[2].name}"):
        read_model(shards[0])
    with pytest.raises(InputError, match="one of 3 parts"):
        read_model(shards[0].rename(path))


def test_fingerprint_follows_the_weights_and_not_the_name(path, tmp_path):
    before = read_model(write_model(path)).fingerprint
    assert read_model(write_model(tmp_path / "other.guff")).fingerprint == before
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")
    assert read_model(path).fingerprint != before


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "web page"),
        (struct.pack("<Q", 20) + b'{"a": 1}', "safetensors"),
        (b"GGUF\3\0", "truncated"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "no architecture"),
    ],
)
def test_files_that_are_not_models(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_model(path)


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in {
        "absent": "Cannot read",
        ".": "a folder",
        "pipe": "not an ordinary",
        "a\0": "Cannot",
    }.items():
        with pytest.raises(InputError, match=message):
            read_model(tmp_path / name)


def test_a_projector_is_not_a_model(path):
    with pytest.raises(InputError, match="no language model"):
        read_model(write_model(path, arch="clip"))


def test_a_download_that_stopped(path):
    size = write_model(path, **DENSE_70B).stat().st_size
    os.truncate(path, size - 1000)
    with pytest.raises(InputError, match=f"truncated: it has {size - 1000:,} of its {size:,} bytes"):
        read_model(path)


ONE_KEY = struct.pack("<QQ", 0, 1)
ABSURD = {
    "tensors": struct.pack("<QQ", 1 << 60, 0),
    "keys": struct.pack("<QQ", 0, 1 << 60),
    "plausible counts of nothing": struct.pack("<QQ", 100_000, 4000),
    "key length": ONE_KEY + struct.pack("<Q", 1 << 33),
    "string length": ONE_KEY + encode_text("a") + struct.pack("<IQ", 8, 1 << 33),
    "numbers": ONE_KEY + encode_text("a") + struct.pack("<IIQ", 9, 10, 1 << 26),
    "strings": ONE_KEY + encode_text("a") + struct.pack("<IIQ", 9, 8, 1 << 26),
    "token length": ONE_KEY + encode_text("tokenizer.ggml.tokens") + struct.pack("<IIQQ", 9, 8, 9, 1 << 33),
    "nested arrays": ONE_KEY + encode_text("a") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000,
    "dimensions": struct.pack("<QQ", 1, 0) + encode_text("t") + struct.pack("<I", 1 << 31),
    "shape": struct.pack("<QQ", 1, 0) + encode_text("t") + struct.pack("<IQQIQ", 2, 1 << 62, 1 << 62, 0, 0),
}


@pytest.mark.parametrize("claim", ABSURD)
def test_absurd_counts_are_refused_in_bounded_memory(path, claim):
    path.write_bytes(b"GGUF\3\0\0\0" + ABSURD[claim])
    os.truncate(path, 20 << 30)  # large enough to make the claim look possible
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="damaged"):
            read_model(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def read_and_plan(path):
    """Either a refusal, or a proposal that can be written out."""
    try:
        model = read_model(path)
    except InputError as error:
        assert error.cause and error.fix
        return
    for dialect in ("ik", "mainline"):
        assert propose(Setup(of_dialect(dialect), model, machine(vram_gib=[1.001]))).to_json()["argv"]


@settings(reuses_folder, max_examples=150)
@given(st.dictionaries(st.integers(4, 1500), st.integers(0, 255), min_size=1, max_size=3))
def test_damage_never_gives_a_traceback(path, changes):
    with write_model(path, layers=1, mtp=1, experts=4, vocab=8, arch="qwen35moe").open("r+b") as file:
        for offset, byte in changes.items():
            file.seek(offset)
            file.write(bytes([byte]))
    read_and_plan(path)


KEYS = [
    "block_count", "context_length", "embedding_length", "attention.head_count", "attention.head_count_kv",
    "attention.sliding_window", "attention.sliding_window_pattern", "attention.kv_lora_rank", "expert_count",
    "expert_used_count", "nextn_predict_layers", "full_attention_interval", "attention.shared_kv_layers",
]  # fmt: skip
VALUES = st.sampled_from([0, 1, -1, 1000, (1 << 32) - 1, 1 << 40, 0.5, "x", True, [], [0, 3], ["a"]])


@settings(reuses_folder, max_examples=150)
@given(
    st.sampled_from(["llama", "gemma3", "gemma4", "qwen35", "deepseek2"]),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3),
    st.dictionaries(
        st.sampled_from(["general.file_type", "general.name", "split.count"]), VALUES, max_size=1
    ),
)
def test_odd_values_never_give_a_traceback(path, arch, keys, metadata):
    read_and_plan(write_model(path, arch=arch, layers=2, mtp=1, vocab=8, keys=keys, metadata=metadata))
