"""GGUF files with sound headers and no weights. They are sparse, so a 70B model costs no disk.

No engine can run them: use the `mtp_model` or `small_model` fixture for that.
"""

import struct
from pathlib import Path

from mtptune.model.tensor_types import BY_NAME, TYPES

TYPE_IDS = {kind.name: number for number, kind in TYPES.items()}


def encode_text(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def _encode(value):
    """A value's GGUF type number and its bytes."""
    if isinstance(value, bool):
        return 7, struct.pack("<?", value)
    if isinstance(value, int):
        return (4, struct.pack("<I", value)) if 0 <= value < 1 << 32 else (11, struct.pack("<q", value))
    if isinstance(value, float):
        return 6, struct.pack("<f", value)
    if isinstance(value, str | bytes):
        return 8, encode_text(value)
    items = [_encode(item) for item in value]
    return 9, struct.pack("<IQ", items[0][0] if items else 4, len(items)) + b"".join(
        data for _, data in items
    )


def write_gguf(path, metadata, tensors=()):
    """`tensors` holds (name, shape, type name), or (name, shape, type number, bytes) for an unknown type."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind, data = _encode(value)
        parts += [encode_text(key), struct.pack("<I", kind), data]
    offset = 0
    for name, shape, kind, *size in tensors:
        layout = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, TYPE_IDS.get(kind, kind), offset)
        parts += [encode_text(name), layout]
        offset += size[0] if size else BY_NAME[kind].size_bytes(shape)
        offset += -offset % 32
    header = b"".join(parts)
    with Path(path).open("wb") as file:
        file.write(header)
        file.truncate(len(header) + -len(header) % 32 + offset)
    return Path(path)


def model_parts(
    *, arch="llama", layers=4, width=256, heads=4, kv_heads=2, ffn=512, vocab=320, context=32768,
    experts=0, used=2, mtp=0, quant="Q8_0", tied=False, keys=None, metadata=None,
):  # fmt: skip
    """The metadata and tensors of a model. `keys` are put under the architecture; `metadata` is as given."""
    own = {
        "block_count": layers + mtp,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
    }
    if experts:
        own |= {"expert_count": experts, "expert_used_count": used}
    if mtp:
        own["nextn_predict_layers"] = mtp
    header = {
        "general.architecture": arch,
        **{f"{arch}.{key}": value for key, value in (own | (keys or {})).items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [f"t{index}" for index in range(vocab)],
        "tokenizer.ggml.eos_token_id": 2,
        **(metadata or {}),
    }
    tensors = [("token_embd.weight", (width, vocab), quant), ("output_norm.weight", (width,), "F32")]
    if not tied:
        tensors.append(("output.weight", (width, vocab), quant))
    suffix, stack = ("_exps", (experts,)) if experts else ("", ())
    for layer in range(layers + mtp):
        block = {
            "attn_q": (width, width),
            "attn_k": (width, width // heads * kv_heads),
            "attn_v": (width, width // heads * kv_heads),
            "attn_output": (width, width),
            f"ffn_gate{suffix}": (width, ffn, *stack),
            f"ffn_up{suffix}": (width, ffn, *stack),
            f"ffn_down{suffix}": (ffn, width, *stack),
        }
        if layer >= layers:
            block["nextn.eh_proj"] = (2 * width, width)
        tensors.append((f"blk.{layer}.attn_norm.weight", (width,), "F32"))
        tensors += [(f"blk.{layer}.{name}.weight", shape, quant) for name, shape in block.items()]
    return header, tensors


def write_model(path, **shape):
    return write_gguf(path, *model_parts(**shape))


def write_split(folder, parts, **shape):
    """The first shard holds the metadata and no tensors. Returns every shard's path."""
    header, tensors = model_parts(**shape)
    paths = []
    for index in range(parts):
        split = {"split.no": index, "split.count": parts, "split.tensors.count": len(tensors)}
        contents = (split, tensors[index - 1 :: parts - 1]) if index else (header | split, ())
        paths.append(write_gguf(folder / f"model-{index + 1:05d}-of-{parts:05d}.gguf", *contents))
    return paths


# Shapes like those of published models, for write_model(path, **SHAPE).
DENSE_8B = {"layers": 32, "width": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "quant": "Q4_K"}
DENSE_70B = {"layers": 80, "width": 8192, "heads": 64, "kv_heads": 8, "ffn": 28672, "quant": "Q4_K"}
MOE_30B = {
    "arch": "qwen3moe", "layers": 48, "width": 2048, "heads": 16, "kv_heads": 4, "ffn": 768,
    "experts": 128, "used": 8, "quant": "Q4_K",
}  # fmt: skip
HYBRID_MTP_27B = {
    "arch": "qwen35", "layers": 64, "mtp": 1, "width": 5120, "heads": 20, "kv_heads": 4, "ffn": 17408,
    "quant": "Q4_K",
    "keys": {
        "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.inner_size": 6144,
        "full_attention_interval": 4,
    },
}  # fmt: skip
MLA_16B = {
    "arch": "deepseek2", "layers": 27, "width": 2048, "heads": 16, "kv_heads": 16, "ffn": 1408,
    "experts": 64, "used": 6,
    "keys": {
        "attention.kv_lora_rank": 512, "rope.dimension_count": 64,
        "attention.key_length": 192, "attention.value_length": 128,
    },
}  # fmt: skip
