"""The proposal starts on real engines, and its sizes are the ones that they print."""

import pytest

from mtptune.flags.propose.proposal import propose
from mtptune.flags.setup import Setup
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.server.server import Server
from mtptune.model.reader import read_model
from tests.support.gguf_files import model_parts, write_gguf
from tests.support.planning import machine


@pytest.fixture(scope="module")
def engine(server_path):
    return inspect_engine(server_path)


def launch(engine, path, tmp_path, draft=None, **fixed):
    proposal = propose(
        Setup(engine.caps, read_model(path), machine(cores=1), draft and read_model(draft)),
        fixed=Settings(**fixed),
        program=str(engine.path),
    )
    with Server(proposal.command, engine.caps, tmp_path / "server.log") as server:
        prompt = server.client.prompt_tokens([{"role": "user", "content": "Count to ten."}])
        reply = server.client.complete(prompt, max_tokens=8, sampling={"temperature": 0})
        return proposal, server.facts(), reply


@pytest.mark.parametrize(
    "fixed",
    [{}, {"ctx": 3000, "kv_type": "q8_0"}, {"ctx": 900, "slots": 3, "flash_attn": False}],
    ids=["proposed", "quantised", "slots"],
)
def test_sizes_for_a_dense_model(engine, small_model, tmp_path, fixed):
    proposal, facts, _ = launch(engine, small_model, tmp_path, **fixed)
    memory = proposal.memory
    assert memory.kv_mib == pytest.approx(facts["kv_mib"], rel=0.01)
    assert memory.host_weights_mib == pytest.approx(sum(facts["model_buffers_mib"].values()), rel=0.01)
    if proposal.settings.repack:
        assert f" {facts['repacked_tensors']} tensors" in proposal.reasons["repack"]


def test_the_proposed_mtp_head_drafts(engine, mtp_model, tmp_path):
    proposal, facts, reply = launch(engine, mtp_model, tmp_path)
    memory = proposal.memory
    assert reply.drafted > 0
    assert (memory.kv_mib, memory.drafter_mib) == pytest.approx(
        (facts["kv_mib"], facts["mtp_kv_mib"]), rel=0.01
    )
    if engine.caps.family == "mainline":
        assert memory.state_mib == pytest.approx(facts["recurrent_mib"], abs=0.01)


def test_an_unused_head_has_no_cache(engine, mtp_model, tmp_path):
    proposal, facts, _ = launch(engine, mtp_model, tmp_path, spec="none")
    assert proposal.memory.kv_mib == pytest.approx(facts["kv_mib"], rel=0.01)
    assert proposal.memory.weights_mib == pytest.approx(sum(facts["model_buffers_mib"].values()), rel=0.01)


def test_the_proposed_draft_model_drafts(engine, medium_model, small_model, tmp_path):
    proposal, facts, reply = launch(engine, medium_model, tmp_path, small_model, ctx=1024, draft_p_min=0)
    assert reply.drafted > 0
    assert proposal.memory.kv_mib == pytest.approx(facts["kv_mib"], rel=0.01)
    weights = sum(tensor.size_bytes for tensor in read_model(small_model).tensors) / 2**20
    assert proposal.memory.drafter_mib == pytest.approx(weights + facts["draft_kv_mib"], rel=0.01)


def write_blank_gemma(path, tokens):
    """A sliding-window model of zeros, which is enough for an engine to size its cache."""
    keys = {"attention.sliding_window": 512, "attention.layer_norm_rms_epsilon": 1e-6}
    vocabulary = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens}
    metadata, tensors = model_parts(
        arch="gemma3", layers=7, vocab=len(tokens), tied=True, keys=keys, metadata=vocabulary
    )
    norms = {
        "attn_q_norm": 64,
        "attn_k_norm": 64,
        "post_attention_norm": 256,
        "ffn_norm": 256,
        "post_ffw_norm": 256,
    }
    tensors += [(f"blk.{n}.{name}.weight", (size,), "F32") for n in range(7) for name, size in norms.items()]
    return write_gguf(path, metadata, tensors)


@pytest.mark.parametrize("slots", [1, 2])
def test_sizes_for_a_sliding_window_model(engine, mtp_model, tmp_path, slots):
    model = read_model(write_blank_gemma(tmp_path / "gemma.gguf", read_model(mtp_model).tokens))
    proposal = propose(
        Setup(engine.caps, model, machine(cores=1)), Settings(slots=slots), program=str(engine.path)
    )
    with Server(proposal.command, engine.caps, tmp_path / "server.log") as server:
        assert proposal.memory.kv_mib == pytest.approx(server.facts()["kv_mib"], rel=0.01)
