"""Which tensors an engine rewrites as it loads: repacking, and ik's merge of up and gate experts."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.predict.placement import Placement
from mtptune.flags.setup import no_gpu_reason, offload_gpus
from mtptune.flags.tables.settings import Settings
from mtptune.flags.with_defaults import has_extra
from mtptune.model.info import ModelInfo, Tensor
from mtptune.probe.profile import Profile

# Type: the number of rows that are interleaved, by which the row count must divide.
_IK_ROWS = dict.fromkeys(("Q4_0", "Q8_0", "Q8_K", "Q8_KV", "IQ4_XS", "MXFP4"), 8) | dict.fromkeys(
    (
        "Q5_0", "Q6_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS",
        "IQ3_S", "IQ4_NL", "IQ2_K", "IQ3_K", "IQ4_K", "IQ5_K", "IQ4_KS", "IQ5_KS", "IQ2_BN",
    ),
    4,
)  # fmt: skip
# Instruction set: what it adds.
_IK_BY_ISA = {"avx512_bf16": {"F16": 16, "BF16": 16}}
_MAINLINE_BY_ISA = {
    "avx2": dict.fromkeys(("Q4_0", "Q4_K", "IQ4_NL", "MXFP4"), 8),
    "avx512": {"Q2_K": 8},
    "dotprod": dict.fromkeys(("Q4_0", "IQ4_NL", "MXFP4", "Q8_0", "Q1_0"), 4)
    | dict.fromkeys(("Q4_K", "Q5_K", "Q6_K"), 8),
    "amx": dict.fromkeys(("Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"), 32),
}
# ik loads these architectures' experts without looking at -muge.
_NEVER_MERGED = frozenset({"llama", "granitemoe", "mistral3", "grok", "arctic", "ernie4_5-moe", "glm-dsa"})


def build_isa(profile: Profile | None, caps: Capabilities) -> Collection[str] | None:
    """The build's instruction sets; where they are unknown, it is taken to be built for this CPU."""
    return caps.isa if caps.isa is not None else (profile and profile.cpu.isa) or None


def pinned_outranks_repack(settings: Settings, profile: Profile | None, caps: Capabilities) -> bool:
    """Beside a card, mainline prefers pinned memory for the weights in RAM."""
    card = any(not gpu.unified for gpu in offload_gpus(profile, caps))
    beside_card = card and not no_gpu_reason(settings, profile, caps)
    return caps.family != "ik" and beside_card and not has_extra(settings, "--no-host")


def repacked(
    model: ModelInfo, placement: Placement, settings: Settings, profile: Profile | None, caps: Capabilities
) -> list[Tensor]:
    """Those of the tensors in RAM that repacking converts."""
    if pinned_outranks_repack(settings, profile, caps):
        return []
    tensors = list(placement.host)
    output = model.output_tensor
    if caps.family != "ik" and output and output.is_lookup and output not in placement.gpu:
        tensors.append(replace(output, name="output.weight"))  # mainline repacks a copy of a tied table
    return repackable(tensors, profile, caps)


def repackable(tensors: Iterable[Tensor], profile: Profile | None, caps: Capabilities) -> list[Tensor]:
    isa = build_isa(profile, caps)
    rows, by_isa = (dict(_IK_ROWS), _IK_BY_ISA) if caps.family == "ik" else ({}, _MAINLINE_BY_ISA)
    for name, types in by_isa.items():
        if isa is None or name in isa:
            rows |= types
    return [
        tensor
        for tensor in tensors
        if tensor.type_name in rows
        and len(tensor.shape) > 1
        and tensor.shape[1] % rows[tensor.type_name] == 0
        and not tensor.is_lookup
    ]


def merge_obstacle(model: ModelInfo) -> str | None:
    """Why ik would merge no layer's up and gate experts."""
    if not model.is_moe:
        return "the model is dense, so it has no experts to merge"
    if any(".ffn_gate_up_exps." in tensor.name for tensor in model.tensors):
        return "the file already holds its up and gate experts merged"
    if model.arch in _NEVER_MERGED:
        return f"ik does not merge the experts of {model.arch} models"
    up, gate = (
        {
            (tensor.layer, tensor.type_name)
            for tensor in model.tensors
            if f".ffn_{kind}_exps.weight" in tensor.name
        }
        for kind in ("up", "gate")
    )
    return "no layer has up and gate experts of one type" if up and not up & gate else None
