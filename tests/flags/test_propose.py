from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import InputError
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.predict.memory import estimate_memory
from mtptune.flags.propose.proposal import propose
from mtptune.flags.rules.drafting import spec_kinds
from mtptune.flags.rules.judge import idle_reason
from mtptune.flags.setup import Setup
from mtptune.flags.tables.catalogue import looks_like_flag
from mtptune.flags.tables.dialects import DIALECTS
from mtptune.flags.tables.settings import Settings
from mtptune.probe.profile import Profile
from tests.support.gguf_files import DENSE_8B, DENSE_70B, HYBRID_MTP_27B, MLA_16B, MOE_30B
from tests.support.planning import IK, MAINLINE, candidate, head_only, machine, model

DENSE, HUGE, MOE, HYBRID, MLA = (model(**s) for s in (DENSE_8B, DENSE_70B, MOE_30B, HYBRID_MTP_27B, MLA_16B))
MACHINES = {
    "cpu": machine(memlock_unlimited=True),
    "two sockets": machine(cores=28, nodes=2, ram_gib=256),
    "small gpu": machine(vram_gib=[8]),
    "two gpus": machine(vram_gib=[24, 24], nodes=2),
    "unified": machine(unified=True, ram_gib=128),
    "unknown": Profile(),
}


def proposal(model, profile, caps=IK, draft=None, **fixed):
    return propose(Setup(caps, model, profile, draft), Settings(**fixed))


def chosen(*args, **fixed):
    return proposal(*args, **fixed).settings


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", MACHINES)
def test_every_setting_is_explained_and_none_is_inert_or_rejected(dialect, name):
    caps, profile = of_dialect(dialect), MACHINES[name]
    for each in (DENSE, MOE, HYBRID, MLA):
        result = propose(Setup(caps, each, profile))
        settings = result.settings
        assert result.reasons.keys() == settings.given().keys()
        assert {*result.reasons, *result.left_out, "extra"} == set(Settings.model_fields)
        assert all(caps.has(word) for word in result.command.args if looks_like_flag(word))
        inert = {key for key in result.reasons if idle_reason(key, candidate(each, settings, profile, caps))}
        assert inert <= {"draft_p_min"}  # always passed, so that a longer draft keeps it
        assert not [finding for finding in result.findings if finding.severity == "error"]
        assert (settings.ctx, settings.slots, settings.kv_type) == (8192, 1, None)
        assert result.memory.fits is (None if name == "unknown" else True)


FIXED = {
    "threads": st.integers(1, 200), "ctx": st.integers(1, 1 << 20), "batch": st.integers(1, 8192),
    "ubatch": st.integers(1, 8192), "slots": st.integers(1, 8), "gpu_layers": st.integers(0, 99),
    "cpu_moe": st.sampled_from([0, 2, "all"]), "mlock": st.booleans(), "mmap": st.booleans(),
    "repack": st.booleans(), "flash_attn": st.booleans(), "kv_type": st.sampled_from(["q8_0", "q8_KV"]),
    "numa": st.sampled_from(["off", "isolate", "interleave"]), "draft_len": st.integers(1, 64),
    "spec": st.sampled_from(["none", "mtp", "ngram+mtp", "suffix"]),
    "drafter_on": st.sampled_from(["gpu", "cpu", "hybrid"]),
}  # fmt: skip


@given(
    st.fixed_dictionaries({}, optional=FIXED),
    st.sampled_from(list(MACHINES)),
    st.sampled_from(list(DIALECTS)),
)
def test_what_the_user_fixes_always_wins(fixed, name, dialect):
    result = proposal(model(arch="qwen35moe", experts=8, mtp=1), MACHINES[name], of_dialect(dialect), **fixed)
    assert fixed.items() <= result.settings.given().items()
    assert {result.reasons[key] for key in fixed} <= {"You set it."}


@pytest.mark.parametrize(
    ("profile", "threads"),
    [
        (machine(cores=8), 8),
        (machine(cores=14, cpu={"performance_cores": 6, "efficiency_cores": 8}), 6),
        (machine(cores=16, cpu={"usable_threads": 4, "usable_cores": 4}), 4),
        (machine(cores=64, cpu={"usable_threads": 63, "usable_cores": 63}), 60),
    ],
)
def test_threads_are_the_usable_performance_cores(profile, threads):
    settings = chosen(DENSE, profile)
    assert settings.threads == settings.batch_threads == threads


def test_numa_policy_follows_how_the_weights_are_loaded():
    two = machine(cores=28, nodes=2, memlock_unlimited=True)
    spread = chosen(DENSE, two)
    assert (spread.numa, spread.threads, spread.repack, spread.mlock) == ("distribute", 28, None, None)
    assert proposal(DENSE, two, repack=True).command.prefix == ("numactl", "--interleave=all")
    pinned = chosen(DENSE, two, numa_node=1)
    assert (pinned.numa, pinned.threads, pinned.repack) == (None, 14, True)
    assert chosen(DENSE, MACHINES["two gpus"]).numa == "isolate"
    assert chosen(DENSE, machine()).numa is None
    with pytest.raises(InputError, match="no NUMA node 2"):
        chosen(DENSE, two, numa_node=2)


@pytest.mark.parametrize("caps", [IK, MAINLINE])
def test_as_much_as_fits_goes_on_the_gpu(caps):
    gpu = machine(vram_gib=[12])

    def fits(each, settings):
        return estimate_memory(candidate(each, settings, gpu, caps)).vram_mib <= 11 * 1024

    assert chosen(DENSE, gpu, caps).gpu_layers == 33
    dense = chosen(HUGE, gpu, caps)
    assert fits(HUGE, dense) and not fits(HUGE, dense.replace(gpu_layers=dense.gpu_layers + 1))
    moe = chosen(MOE, gpu, caps)
    assert (moe.gpu_layers, moe.ubatch) == (49, 2048)
    assert fits(MOE, moe) and not fits(MOE, moe.replace(cpu_moe=moe.cpu_moe - 1))
    assert chosen(MOE, machine(vram_gib=[2.2]), caps).cpu_moe == "all"
    assert chosen(MOE, machine(vram_gib=[24]), caps).cpu_moe is None


def test_a_build_without_a_gpu_plans_for_the_cpu():
    result = proposal(DENSE, machine(vram_gib=[24]), replace(IK, gpu=False))
    assert (result.settings.gpu_layers, result.memory.vram_mib) == (None, 0)
    assert "build-without-gpu" in {finding.id for finding in result.findings}


def test_mlock_only_where_the_limit_and_ram_allow():
    assert chosen(DENSE, machine(memlock_mib=8192)).mlock
    for profile in (machine(memlock_mib=8), machine(), machine(ram_gib=4, memlock_unlimited=True)):
        assert chosen(DENSE, profile).mlock is None
    assert "repacked copy" in proposal(DENSE, MACHINES["cpu"], MAINLINE).left_out["mlock"]


def test_repack_only_where_it_converts_something_and_ram_allows():
    assert chosen(DENSE, machine()).repack
    assert chosen(model(quant="IQ3_KT"), machine()).repack is None
    assert chosen(model(quant="F16"), machine()).repack is None
    assert chosen(model(quant="F16"), machine(cpu={"isa": ["avx2", "avx512_bf16"]})).repack
    assert chosen(HUGE, machine(ram_gib=32)).repack is None
    assert chosen(MOE, machine(vram_gib=[8])).repack is None
    assert chosen(DENSE, machine(), mmap=True).repack is None
    assert chosen(HUGE, machine(ram_gib=64), MAINLINE).repack is False


def test_merge_and_mla_only_where_ik_applies_them():
    assert (chosen(MLA, machine()).mla, chosen(MLA, machine()).merge_up_gate) == (3, True)
    for settings in (
        chosen(MLA, machine(), MAINLINE),
        chosen(model(arch="granitemoe", experts=8), machine()),
    ):
        assert (settings.mla, settings.merge_up_gate) == (None, None)


def test_context_is_modest_and_shrinks_only_to_fit():
    assert chosen(model(context=2048), machine()).ctx == 2048
    assert chosen(DENSE, machine(ram_gib=5)).ctx == 4096
    assert chosen(DENSE, machine(ram_gib=2)).ctx == 8192
    assert chosen(DENSE, machine(), MAINLINE, slots=2).ctx == 16384


def test_speculation_uses_the_best_drafter_at_hand():
    small = model(layers=2)
    assert (chosen(HYBRID, machine()).spec, chosen(HYBRID, machine()).draft_len) == ("mtp", 3)
    assert chosen(model(**MOE_30B | {"arch": "glm4moe", "mtp": 1}), machine()).draft_len == 2
    assert (
        chosen(DENSE, machine(), draft=small).spec == chosen(HYBRID, machine(), draft=small).spec == "draft"
    )
    assert chosen(DENSE, machine()).spec == "ngram"
    assert chosen(HYBRID, machine(), slots=4).spec is None
    with pytest.raises(InputError, match="needs a draft model"):
        chosen(DENSE, machine(), spec="draft")


def test_mainline_is_given_the_short_ngram_match_that_ik_has_by_default():
    assert chosen(DENSE, machine(), MAINLINE).ngram_match == 12
    assert chosen(DENSE, machine(), IK).ngram_match is None
    assert chosen(DENSE, machine(), MAINLINE, spec="none").ngram_match is None


def test_ik_gets_a_small_batch_for_mtp_with_a_large_vocabulary():
    wide = model(arch="qwen35", mtp=1, vocab=100_000)
    assert (chosen(wide, machine()).batch, chosen(wide, machine(), MAINLINE).batch) == (512, 2048)


def test_spec_kinds_depend_on_the_build():
    glm, old = model(arch="glm4moe", mtp=1), of_dialect("mainline-9222")
    assert spec_kinds(Setup(IK, glm, draft=model())) == ["mtp", "draft", "ngram", "ngram+mtp", "ngram+draft"]
    assert spec_kinds(Setup(old, glm, draft=None)) == ["ngram"]
    gemma, assistant = model(arch="gemma4"), model(arch="gemma4-assistant")
    assert ["mtp" in spec_kinds(Setup(caps, gemma, draft=assistant)) for caps in (IK, MAINLINE, old)] == [
        True,
        True,
        False,
    ]
    assert [
        "eagle3" in spec_kinds(Setup(caps, DENSE, draft=model(arch="eagle3"))) for caps in (MAINLINE, old)
    ] == [
        True,
        False,
    ]


def frees(result):
    return {place.drafter_on: place.frees_mib for place in result.drafter_places}


def test_what_each_place_frees_for_an_embedded_head():
    gpu = machine(vram_gib=[24])
    block = sum(tensor.size_bytes for tensor in HYBRID.tensors if tensor.layer == 64) / 2**20
    snapshots = 3 * 598.5 / 4
    with_flag = replace(MAINLINE, options=MAINLINE.options | {"--cpu-mtp"})
    everything = pytest.approx({"gpu": 0, "hybrid": snapshots, "cpu": snapshots + block})
    assert frees(proposal(HYBRID, gpu)) == everything
    assert frees(proposal(HYBRID, gpu, with_flag)) == everything
    assert frees(proposal(HYBRID, gpu, MAINLINE)) == pytest.approx({"gpu": 0, "cpu": block})
    assert "--cpu-mtp" in proposal(HYBRID, gpu, with_flag, drafter_on="cpu").command.args
    assert "--cpu-mtp" not in proposal(HYBRID, gpu, MAINLINE, drafter_on="cpu").command.args


def test_the_drafter_moves_to_the_cpu_when_that_keeps_every_layer_on_the_gpu():
    draft = model(**DENSE_8B | {"layers": 4})
    assert chosen(DENSE, machine(vram_gib=[8]), draft=draft).drafter_on == "gpu"
    tight = proposal(DENSE, machine(vram_gib=[6]), draft=draft)
    assert (tight.settings.drafter_on, tight.settings.gpu_layers, tight.settings.drafter_threads) == (
        "cpu",
        33,
        8,
    )
    assert frees(tight)["cpu"] >= tight.memory.drafter_mib


def test_a_cpu_drafter_gets_a_numa_node_to_itself():
    head = head_only(**HYBRID_MTP_27B)
    target = model(**HYBRID_MTP_27B | {"mtp": 0})
    result = proposal(target, MACHINES["two gpus"], MAINLINE, head, drafter_on="cpu")
    assert (result.settings.spec, result.settings.drafter_threads) == ("mtp", 4)
    assert result.command.prefix == ("numactl", "--cpunodebind=0", "--membind=0")


def test_unified_memory_gains_nothing_from_cpu_drafting():
    assert "Unified memory gains nothing" in proposal(HYBRID, MACHINES["unified"]).reasons["drafter_on"]
    result = proposal(HYBRID, MACHINES["unified"], drafter_on="cpu")
    assert set(frees(result).values()) == {0}
    assert "drafter-unified-memory" in {finding.id for finding in result.findings}


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("cpu_moe", {}, "no GPU"),
        ("kv_offload", {}, "no GPU"),
        ("mla", {}, "no MLA"),
        ("merge_up_gate", {}, "dense"),
        ("numa", {}, "one NUMA node"),
        ("mmap", {"repack": True}, "already turns mmap off"),
        ("draft_len", {}, "speculation is off"),
        ("draft_p_min", {"spec": "mtp", "draft_len": 1}, "first draft token"),
    ],
)
def test_inert_settings(name, values, reason):
    assert reason in idle_reason(name, candidate(DENSE, Settings(**values), machine(), IK))


def test_without_facts_nothing_is_called_inert():
    names = ("gpu_layers", "cpu_moe", "kv_offload", "mla", "merge_up_gate", "repack", "numa", "drafter_on")
    assert {idle_reason(name, candidate(None, Settings(spec="mtp"), None, IK)) for name in names} == {None}
