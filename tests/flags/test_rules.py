"""Each rule is shown to fire, and to stay silent on the nearest sound case."""

import pytest

from mtptune.flags.capabilities import of_dialect
from mtptune.flags.rules.judge import judge
from mtptune.flags.tables.settings import Settings
from mtptune.model.reader import read_model
from tests.support.gguf_files import (
    DENSE_8B,
    DENSE_70B,
    HYBRID_MTP_27B,
    MLA_16B,
    MOE_30B,
    model_parts,
    write_gguf,
)
from tests.support.planning import IK, MAINLINE, candidate, from_parts, machine, model

DENSE, HUGE, MOE, HYBRID = (model(**shape) for shape in (DENSE_8B, DENSE_70B, MOE_30B, HYBRID_MTP_27B))
CPU, GPU, TWO_NODES = machine(), machine(vram_gib=[8]), machine(cores=28, nodes=2)


def found(model=DENSE, profile=CPU, caps=IK, draft=None, **values):
    settings = Settings(**{"ctx": 4096, "slots": 1, "jinja": True} | values)
    return {one.finding.id: one.finding for one in judge(candidate(model, settings, profile, caps, draft))}


def test_a_sound_launch_has_no_findings():
    assert found(threads=8) == found(None, None) == {}


def test_long_drafts_on_a_moe_are_warned_of():
    glm = model(**MOE_30B | {"arch": "glm4moe", "mtp": 1})
    assert "speculation-may-slow" in found(glm, spec="mtp", draft_len=10, draft_p_min=0)
    assert found(glm, spec="mtp", draft_len=2, draft_p_min=0) == {}
    assert "speculation-may-slow" in found(draft=DENSE, spec="draft", draft_len=1, draft_p_min=0)


def test_a_drafter_with_another_vocabulary_is_an_error():
    assert found(draft=model(vocab=9000), spec="draft")["drafter-mismatch"].severity == "error"
    assert found(draft=model(), spec="draft", batch=4096, draft_len=2) == {}


def test_mtp_with_more_than_one_slot_is_judged_by_dialect():
    assert found(HYBRID, spec="mtp", slots=8)["mtp-with-slots"].severity == "error"
    june = found(HYBRID, caps=of_dialect("ik-june"), spec="mtp", slots=8)
    assert "removes MTP" in june["mtp-with-slots"].message
    assert "recurrent state" in found(HYBRID, caps=MAINLINE, spec="mtp", slots=None)["mtp-with-slots"].message
    assert found(None, None, spec="ngram", slots=2)["speculation-with-slots"].severity == "error"
    assert found(HYBRID, spec="mtp", draft_len=2) == {}


def test_a_draft_model_that_nothing_uses_is_named():
    assert "spec=draft" in found(caps=MAINLINE, draft=model())["drafter-unused"].fix
    assert found(caps=of_dialect("mainline-9222"), draft=model()) == {}


def test_a_file_that_misstates_its_mtp_head_is_named():
    metadata, tensors = model_parts(arch="qwen35", mtp=1)
    stripped = from_parts(metadata, [tensor for tensor in tensors if not tensor[0].startswith("blk.4.")])
    assert (stripped.has_mtp, stripped.n_layers) == (False, 4)
    assert "lacks its tensors" in found(stripped)["mtp-head-inconsistent"].message
    assert found(stripped, spec="mtp")["mtp-unavailable"].severity == "error"
    glm = model(arch="glm4moe", mtp=1)
    assert (
        "does not run" in found(glm, caps=of_dialect("mainline-9222"), spec="mtp")["mtp-unavailable"].message
    )
    assert found(glm, spec="mtp", draft_len=2) == {}


def test_interleaved_tensors_on_a_gpu_are_warned_of():
    interleaved = model(quant="Q4_K_R4")
    assert "interleaved-tensors-on-gpu" in found(interleaved, GPU)
    assert found(interleaved) == {}


def test_an_architecture_that_ik_computes_wrongly_is_warned_of():
    assert "architecture-misread" in found(model(arch="granitemoe", experts=4))
    assert "architecture-misread" not in found(model(arch="qwen3moe", experts=4))


def test_mlock_above_the_limit_is_warned_of():
    assert "ulimit -l" in found(profile=machine(memlock_mib=2048), mlock=True)["mlock-limit"].fix
    assert "mlock-limit" in found(None, machine(memlock_mib=8), mlock=True)
    assert found(profile=machine(memlock_unlimited=True), mlock=True) == {}
    assert found(profile=machine(memlock_mib=2048, vram_gib=[8]), mlock=True) == {}  # only host weights count


def test_weights_larger_than_vram_are_an_error():
    assert found(HUGE, GPU, gpu_layers=99)["vram-short"].severity == "error"
    assert "vram-short" not in found(HUGE, GPU, MAINLINE)  # it fits the model by itself
    assert "vram-short" not in found(MOE, GPU, gpu_layers=99, extra=["-ot", "exps=CPU"])


def test_no_vram_left_for_a_long_prompt_is_warned_of():
    assert "long prompt" in found(profile=machine(vram_gib=[5]), gpu_layers=99)["vram-reserve"].message
    assert found(profile=GPU, gpu_layers=99) == {}


def test_repacking_that_outgrows_ram_is_warned_of():
    assert "second copy" in found(HUGE, caps=MAINLINE)["repack-memory"].message
    assert "repack-memory" not in found(HUGE, caps=MAINLINE, repack=False)
    small = machine(ram_gib=32)
    assert "mmap off" in found(HUGE, small, repack=True)["repack-memory"].message
    assert "from disk" in found(HUGE, small)["ram-short"].message
    assert "swapping" in found(HUGE, small, mmap=False)["ram-short"].message


def test_a_large_or_unknown_cache_is_named():
    keys = {"attention.sliding_window": 1024, "attention.key_length": 128, "attention.value_length": 128}
    gemma = model(arch="gemma3", layers=62, heads=32, kv_heads=16, context=131072, keys=keys)
    unset = found(gemma, ctx=None)
    assert "62.0 GiB" in unset["ctx-unset"].message
    assert "sliding-window-full-size" in unset
    assert found(gemma, caps=MAINLINE) == {}
    assert "kv-size-unknown" in found(model(arch="novel"))


def test_slots_that_divide_or_share_the_context_are_named():
    assert "2,048 of the 4,096" in found(slots=2)["slots-divide-context"].message
    assert "4 slots" in found(caps=MAINLINE, slots=None)["slots-share-context"].message
    assert found(slots=None) == {}


def test_a_context_beyond_the_training_length():
    assert "ctx-beyond-training" in found(model(), ctx=65536)
    assert found(model(), ctx=65536, extra=["--override-kv", "llama.context_length=int:65536"]) == {}


def test_a_quantized_v_cache_without_flash_attention_is_an_error():
    finding = found(None, None, kv_type="q8_0", flash_attn=False)["quantized-v-needs-flash-attn"]
    assert finding.severity == "error" and "not a Python package" in finding.fix
    assert "quantized-v-needs-flash-attn" in found(flash_attn=False, extra=["--cache-type-v", "q4_0"])
    assert {*found(kv_type="q8_0"), *found(flash_attn=False, extra=["-ctk", "q8_0"])} == {"changes-output"}


def test_cache_types_that_a_back_end_lacks_are_named():
    assert "kv-type-aborts" in found(kv_type="q5_1")
    assert "kv-types-differ" in found(profile=GPU, extra=["-ctk", "q8_0"])
    assert "mla-off" in found(model(**MLA_16B), mla=0)
    assert list(found(caps=MAINLINE, kv_type="q5_1")) == ["changes-output"]


def test_repack_beside_a_gpu_is_warned_of():
    assert "ubatch" in found(MOE, GPU, repack=True, cpu_moe="all")["repack-with-gpu"].fix
    assert "repack-with-gpu" in found(None, None, repack=True, gpu_layers=99, extra=["-ot", "exps=CPU"])
    assert found(MOE, repack=True) == found(profile=GPU, repack=True) == {}


def test_a_type_that_the_engine_does_not_read_is_an_error(tmp_path):
    assert (
        "only ik_llama.cpp" in found(model(quant="IQ3_KS"), caps=MAINLINE)["tensor-type-unsupported"].message
    )
    assert "--engine mainline" in found(model(quant="TQ1_0"))["tensor-type-unsupported"].fix
    assert found(model(quant="IQ3_KS")) == {}
    metadata, tensors = model_parts()
    newer = read_model(write_gguf(tmp_path / "new.gguf", metadata, [*tensors, ("x", (32, 1), 777, 32)]))
    assert found(newer)["tensor-type-unknown"].severity == "warning"


def test_more_threads_than_fast_cores_are_warned_of():
    hybrid = machine(cores=14, cpu={"performance_cores": 6, "efficiency_cores": 8})
    assert "Efficiency cores" in found(profile=hybrid, threads=14)["too-many-threads"].message
    assert "share cores" in found(threads=16)["too-many-threads"].message
    assert "too-many-threads" in found(profile=machine(cpu={"usable_threads": 2, "usable_cores": 2}))
    assert "threads-past-bandwidth" in found(profile=machine(cores=64), threads=64)
    assert found(profile=hybrid, threads=6) == {}


def test_an_odd_thread_count_is_warned_of():
    assert "60" in found(None, None, threads=63)["odd-thread-count"].fix
    assert found(None, None, threads=64) == found(None, None, threads=3) == {}


def test_the_page_cache_on_the_wrong_node_is_warned_of():
    assert "drop_caches" in found(profile=TWO_NODES, numa="distribute")["numa-page-cache"].fix
    assert found(profile=TWO_NODES, numa="interleave", mmap=False) == found(numa="distribute") == {}


def test_the_load_mode_of_a_large_model_gets_a_note():
    assert "load-mode-numa" in found(profile=TWO_NODES, numa="distribute", mmap=False)
    assert "load-mode-numa" in found(profile=TWO_NODES, caps=MAINLINE, extra=["--load-mode", "dio"])
    assert "load-mode" in found(HUGE)


@pytest.mark.parametrize(("caps", "warned"), [(IK, True), (MAINLINE, False)])
def test_ik_on_a_cpu_without_avx2_is_warned_of(caps, warned):
    assert ("ik-needs-avx2" in found(profile=machine(cpu={"isa": ["avx"]}), caps=caps)) is warned
