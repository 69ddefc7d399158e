"""A tiny `qwen35` model with an MTP head, whose behaviour is built in by hand.

Its vocabulary has made-up words in one long cycle: after a word it writes the next one, by a margin that no
rounding can upset, and it never stops. After any other token, attention over the prompt picks where in the
cycle to start. The head knows the next word after four words in five. After the fifth it is either
confidently wrong or unsure, so a draft threshold has something to cut.
"""

import string
from itertools import product
from pathlib import Path

import gguf
import numpy as np

N_WORDS = 1500
HEAD_ERROR_RATE = 0.2
CONTEXT_LENGTH = 8192
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

# No engine knows it by its look. It takes tools, thinks unless told not to, and refuses two questions in a
# row.
AGENT_TEMPLATE = (
    "{% if tools %}{{ '@tools\n' }}{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}"
    "{% for message in messages %}"
    "{% if loop.index0 == 1 and message['role'] == 'user' and messages[0]['role'] == 'user' %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '@' + message['role'] + '\n' + (message['content'] or '') + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '@assistant\n<think>\n' }}"
    "{% if enable_thinking is defined and not enable_thinking %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}"
)
WIDTH, FFN, HEADS, KV_HEADS, HEAD_DIM = 256, 512, 4, 2, 64
STATE, GROUPS, RANK = 64, 2, 4
# An embedding's first half is read by the model, and its second half by the head.
HALF = WIDTH // 2
# Small enough that a block runs without changing which word wins.
FAINT = 1e-4


def write_mtp_model(path, template=CHAT_TEMPLATE, *, layers=2, ffn=FFN):
    """More `layers` and a wider `ffn` write the same words, and make a pass wait on memory as a real one
    does.
    """
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "qwen35")
    _add_shape(writer, layers, ffn)
    n_vocab = _add_vocabulary(writer, rng)
    writer.add_chat_template(template)
    for name, values in _tensors(rng, n_vocab, layers):
        # Only the faint matrices can be repacked, so that repacking does not change the first word.
        if ".ffn_" in name:
            kind = gguf.GGMLQuantizationType.Q8_0
            data, copies = gguf.quants.quantize(values, kind), ffn // FFN
            if copies > 1:  # the wider part adds nothing, as its way down is all zeros
                data = (
                    np.pad(data, [(0, 0), (0, data.shape[1] * (copies - 1))])
                    if "down" in name
                    else np.tile(data, (copies, 1))
                )
            writer.add_tensor(name, data, raw_dtype=kind)
        elif name == "token_embd.weight":
            writer.add_tensor(name, values.astype(np.float16))
        else:
            writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _add_shape(writer, layers, ffn):
    writer.add_name("tiny-mtp")
    sizes = {
        "block_count": layers + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": 2,
        "context_length": CONTEXT_LENGTH,
        "embedding_length": WIDTH,
        "feed_forward_length": ffn,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "rope.dimension_count": HEAD_DIM,
        "ssm.conv_kernel": 4,
        "ssm.state_size": STATE,
        "ssm.group_count": GROUPS,
        "ssm.time_step_rank": RANK,
        "ssm.inner_size": STATE * RANK,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"qwen35.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(10000.0)
    writer.add_array("qwen35.rope.dimension_sections", [11, 11, 10, 0])


def _add_vocabulary(writer, rng):
    """The words come last. The short pieces keep prompts near two characters a token."""
    syllables = ["".join(pair) for pair in product("bdfgklmnprstvz", "aeiou")]
    words = rng.choice(["▁" + a + b for a, b in product(syllables, repeat=2)], N_WORDS, replace=False)
    letters = "▁" + string.ascii_lowercase
    groups = [
        (gguf.TokenType.UNKNOWN, ["<unk>"]),
        (gguf.TokenType.CONTROL, ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]),
        (gguf.TokenType.BYTE, [f"<0x{byte:02X}>" for byte in range(256)]),
        (gguf.TokenType.NORMAL, [*letters, *map("".join, product(letters, repeat=2)), *words.tolist()]),
    ]
    tokens = [token for _, group in groups for token in group]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([kind for kind, group in groups for _ in group])
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return len(tokens)


def _tensors(rng, n_vocab, layers):
    embedding, output = _word_cycle(rng, n_vocab)
    yield "token_embd.weight", embedding
    yield "output_norm.weight", np.ones(WIDTH)
    yield "output.weight", output
    blocks = [_recurrent(rng), _attention(rng, 0.003)]
    blocks += [_attention(rng, FAINT) if index % 2 else _recurrent(rng) for index in range(2, layers)]
    blocks.append(_attention(rng, FAINT) | _head())
    for index, block in enumerate(blocks):
        for name, values in (block | _feed_forward(rng)).items():
            yield f"blk.{index}.{name}", values


def _word_cycle(rng, n_vocab):
    codes = rng.choice([-1.0, 1.0], (N_WORDS, HALF))
    head_codes = codes.copy()
    mistakes = rng.choice(N_WORDS, int(N_WORDS * HEAD_ERROR_RATE), replace=False)
    wrong, unsure = np.array_split(mistakes, 2)
    head_codes[wrong] = codes[(wrong + N_WORDS // 2) % N_WORDS]
    head_codes[unsure] = rng.choice([-1.0, 1.0], (len(unsure), HALF))

    embedding = np.zeros((n_vocab, WIDTH))
    embedding[:, HALF:] = rng.choice([-1.0, 1.0], (n_vocab, HALF))
    embedding[-N_WORDS:] = np.hstack([codes, head_codes])
    output = np.zeros((n_vocab, WIDTH))
    output[-N_WORDS:, :HALF] = 0.2 * np.roll(codes, 1, axis=0)
    return embedding, output


def _head():
    """Move the head's half of the token's embedding to where the output matrix looks."""
    projection = np.zeros((WIDTH, 2 * WIDTH))
    projection[:HALF, HALF:WIDTH] = projection[HALF:, HALF:WIDTH] = np.eye(HALF)
    norms = {f"nextn.{name}.weight": np.ones(WIDTH) for name in ("enorm", "hnorm", "shared_head_norm")}
    return {"nextn.eh_proj.weight": projection, **norms}


def _feed_forward(rng):
    return {
        "attn_norm.weight": np.ones(WIDTH),
        "post_attention_norm.weight": np.ones(WIDTH),
        "ffn_gate.weight": rng.normal(0, 0.02, (FFN, WIDTH)),
        "ffn_up.weight": rng.normal(0, 0.02, (FFN, WIDTH)),
        "ffn_down.weight": rng.normal(0, FAINT, (WIDTH, FFN)),
    }


def _attention(rng, output_scale):
    return {
        "attn_q.weight": rng.normal(0, 0.02, (2 * HEADS * HEAD_DIM, WIDTH)),
        "attn_k.weight": rng.normal(0, 0.02, (KV_HEADS * HEAD_DIM, WIDTH)),
        "attn_v.weight": rng.normal(0, 0.1, (KV_HEADS * HEAD_DIM, WIDTH)),
        "attn_output.weight": rng.normal(0, output_scale, (WIDTH, HEADS * HEAD_DIM)),
        # Sharp attention rests on a few tokens; an even average would look alike for all English prompts.
        "attn_q_norm.weight": np.full(HEAD_DIM, 4.0),
        "attn_k_norm.weight": np.ones(HEAD_DIM),
    }


def _recurrent(rng):
    inner = RANK * STATE
    mixed = 2 * GROUPS * STATE + inner
    return {
        "attn_qkv.weight": rng.normal(0, 0.02, (mixed, WIDTH)),
        "attn_gate.weight": rng.normal(0, 0.02, (inner, WIDTH)),
        "ssm_conv1d.weight": rng.normal(0, 0.5, (mixed, 4)),
        "ssm_dt.bias": np.zeros(RANK),
        "ssm_a": -np.ones(RANK),
        "ssm_alpha.weight": rng.normal(0, 0.02, (RANK, WIDTH)),
        "ssm_beta.weight": rng.normal(0, 0.02, (RANK, WIDTH)),
        "ssm_norm.weight": np.ones(STATE),
        "ssm_out.weight": rng.normal(0, FAINT, (WIDTH, inner)),
    }
