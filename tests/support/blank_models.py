"""Sparse models of zeros that real engines load. They have real sizes, cost no disk, and write nonsense."""

from tests.support.gguf_files import write_gguf

_HYBRID = {"heads": 16, "kv_heads": 2, "head_dim": 256, "mtp": 1}
# Shapes like those of published models, for write_blank(path, **SHAPE).
LLAMA = {
    "arch": "llama",
    "layers": 32,
    "width": 4096,
    "ffn": 14336,
    "heads": 32,
    "kv_heads": 8,
    "vocab": 128256,
}
QWEN3_MOE = {
    "arch": "qwen3moe", "layers": 48, "width": 2048, "ffn": 768, "experts": 128, "heads": 32, "kv_heads": 4,
    "vocab": 151936,
}  # fmt: skip
HYBRID_MOE = _HYBRID | {
    "arch": "qwen35moe", "layers": 40, "width": 2048, "ffn": 512, "experts": 256, "vocab": 248320,
}  # fmt: skip
HYBRID_DENSE = _HYBRID | {
    "arch": "qwen35", "layers": 64, "width": 5120, "ffn": 17408, "heads": 24, "kv_heads": 4, "v_heads": 48,
    "vocab": 248320,
}  # fmt: skip
BIG_MOE = HYBRID_MOE | {"layers": 48, "width": 3072, "ffn": 1024, "experts": 136, "quant": "Q8_0"}
_STATE, _K_HEADS = 128, 16


def write_blank(path, **shape):
    return write_gguf(path, *blank_parts(**shape))


def blank_parts(
    *, arch, layers, width, ffn, heads, kv_heads, vocab, head_dim=128, v_heads=32, experts=0, mtp=0,
    quant="Q4_K", tied=False,
):  # fmt: skip
    is_hybrid = arch.startswith("qwen35")
    keys = {
        "block_count": layers + mtp,
        "context_length": 262144,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64 if is_hybrid else head_dim,
    }
    if experts:
        keys |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": ffn}
    if is_hybrid:
        keys |= {
            "nextn_predict_layers": mtp,
            "full_attention_interval": 4,
            "expert_shared_feed_forward_length": ffn,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": _STATE,
            "ssm.group_count": _K_HEADS,
            "ssm.time_step_rank": v_heads,
            "ssm.inner_size": _STATE * v_heads,
        }
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    metadata = {
        "general.architecture": arch,
        **{f"{arch}.{key}": value for key, value in keys.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": special + [f"t{index}" for index in range(vocab - len(special))],
    }
    shapes = {"token_embd.weight": (width, vocab), "output_norm.weight": (width,)}
    shapes |= {} if tied else {"output.weight": (width, vocab)}
    for layer in range(layers + mtp):
        is_recurrent = is_hybrid and layer < layers and (layer + 1) % 4
        block = (
            _recurrent(width, v_heads) if is_recurrent else _attention(arch, width, heads, kv_heads, head_dim)
        )
        block |= {"attn_norm": (width,), "post_attention_norm" if is_hybrid else "ffn_norm": (width,)}
        block |= _feed_forward(width, ffn, experts, is_shared=is_hybrid)
        if layer >= layers:
            block |= {f"nextn.{name}": (width,) for name in ("enorm", "hnorm", "shared_head_norm")}
            block["nextn.eh_proj"] = (2 * width, width)
        for name, shape in block.items():
            shapes[f"blk.{layer}.{name}" + ".weight" * (name not in ("ssm_a", "ssm_dt.bias"))] = shape

    def kind(name, shape):
        return "F32" if len(shape) == 1 or "conv1d" in name or "gate_inp" in name else quant

    return metadata, [(name, shape, kind(name, shape)) for name, shape in shapes.items()]


def _attention(arch, width, heads, kv_heads, head_dim):
    gated = 2 if arch.startswith("qwen35") else 1
    return {
        "attn_q": (width, gated * heads * head_dim),
        "attn_k": (width, kv_heads * head_dim),
        "attn_v": (width, kv_heads * head_dim),
        "attn_output": (heads * head_dim, width),
    } | ({} if arch == "llama" else {"attn_q_norm": (head_dim,), "attn_k_norm": (head_dim,)})


def _recurrent(width, v_heads):
    inner = _STATE * v_heads
    mixed = 2 * _K_HEADS * _STATE + inner
    return {
        "attn_qkv": (width, mixed),
        "attn_gate": (width, inner),
        "ssm_conv1d": (4, mixed),
        "ssm_dt.bias": (v_heads,),
        "ssm_a": (v_heads,),
        "ssm_alpha": (width, v_heads),
        "ssm_beta": (width, v_heads),
        "ssm_norm": (_STATE,),
        "ssm_out": (inner, width),
    }


def _feed_forward(width, ffn, experts, *, is_shared):
    plain = {"ffn_gate": (width, ffn), "ffn_up": (width, ffn), "ffn_down": (ffn, width)}
    if not experts:
        return plain
    routed = {f"{name}_exps": (*shape, experts) for name, shape in plain.items()}
    shared = {f"{name}_shexp": shape for name, shape in plain.items()} | {"ffn_gate_inp_shexp": (width,)}
    return routed | {"ffn_gate_inp": (width, experts)} | (shared if is_shared else {})
