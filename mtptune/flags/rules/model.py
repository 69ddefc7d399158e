"""Trouble between a model, its drafter and the engine."""

from collections.abc import Iterator

from mtptune.core.findings import Finding
from mtptune.flags.commands.speculation_flags import drafts_unasked
from mtptune.flags.predict.placement import drafts_from_file
from mtptune.flags.predict.situation import Situation
from mtptune.flags.predict.speculation import break_even_acceptance
from mtptune.flags.predict.speed import draft_token_cost
from mtptune.flags.rules.inert import mtp_obstacle
from mtptune.flags.setup import is_unified, no_gpu_reason
from mtptune.flags.with_defaults import IK_MLA_ARCHS, NO_FLASH_ATTN_ARCHS, drafter_needs_whole_batch
from mtptune.model.drafter import drafter_problem
from mtptune.model.info import SPECIAL_DRAFTERS
from mtptune.model.tensor_types import BY_NAME

_ENGINE_NAMES = {"ik": "ik_llama.cpp", "mainline": "llama.cpp"}
_UNQUANTISED = frozenset({"f32", "f16", "bf16"})
_RARE_ACCEPTANCE = 0.8  # few workloads stay above it


def _tensor_types(case: Situation) -> Iterator[Finding]:
    for model in filter(None, (case.model, case.draft)):
        if unknown := sorted(name for name in model.type_bytes if name not in BY_NAME):
            yield Finding(
                "tensor-type-unknown",
                "warning",
                f"{model.path.name} holds tensor types that no known build reads ({', '.join(unknown[:5])}).",
                "Use the engine and version that its publisher names.",
            )
        known = [BY_NAME[name] for name in sorted(model.type_bytes) if name in BY_NAME]
        if foreign := [kind.name for kind in known if case.caps.family not in kind.engines]:
            other = "mainline" if case.ik else "ik"
            yield Finding(
                "tensor-type-unsupported",
                "error",
                f"{model.path.name} holds {', '.join(foreign)} tensors, "
                f"which only {_ENGINE_NAMES[other]} reads.",
                f"Use --engine {other}, or another quantisation of the model.",
            )


def _misread_architecture(case: Situation) -> Iterator[Finding]:
    if case.ik and case.model and case.model.arch == "granitemoe":
        yield Finding(
            "architecture-misread",
            "warning",
            "ik_llama.cpp (August 2026) loads granitemoe models without complaint, and then writes nonsense.",
            "Read a reply before you trust the speed, or use --engine mainline.",
        )


def _interleaved_on_gpu(case: Situation) -> Iterator[Finding]:
    names = {tensor.type_name for tensor in case.placement.gpu} if case.placement and case.ik else ()
    if interleaved := sorted(name for name in names if name.endswith(("_R4", "_R8", "_R16"))):
        yield Finding(
            "interleaved-tensors-on-gpu",
            "warning",
            f"{', '.join(interleaved)} tensors are laid out for a CPU. "
            "Some GPU back ends turn them into nonsense.",
            "Read a reply before you trust the speed, or use a file without _R4 and _R8 types.",
        )


def _drafter_file(case: Situation) -> Iterator[Finding]:
    model, draft, settings = case.model, case.draft, case.settings
    if model and (model.is_mtp_drafter or model.arch in SPECIAL_DRAFTERS):
        message = f"{model.path.name} is only a drafter, and cannot answer by itself."
        yield Finding(
            "model-is-drafter", "error", message, "Name the full model, and this file as its drafter."
        )
    if not draft:
        return
    if model and (problem := drafter_problem(model, draft)):
        message = f"{draft.path.name} cannot draft for this model: {problem}."
        yield Finding("drafter-mismatch", "error", message, "Use a drafter of the model's own family.")
    implied = settings.spec is None and drafts_unasked(case.caps)
    if model and model.has_mtp and draft.is_mtp_drafter:
        message = f"The model has an MTP head of its own, so {draft.path.name} is not needed."
        yield Finding("drafter-unused", "note", message, "Leave the file out.")
    elif not implied and not drafts_from_file(settings, model, draft):
        kind = "mtp" if draft.is_mtp_drafter else SPECIAL_DRAFTERS.get(draft.arch, "draft")
        message = f"No speculation type uses {draft.path.name}, so it will draft nothing."
        yield Finding("drafter-unused", "warning", message, f"Set spec={kind}, or leave the file out.")


def _mtp_head(case: Situation) -> Iterator[Finding]:
    model = case.model
    if not model or model.is_mtp_drafter:
        return
    obstacle = mtp_obstacle(model, case.draft, case.caps)
    fix = "Use a file published with its MTP (nextn) tensors, on a build that runs them."
    if obstacle and "mtp" in case.settings.stages:
        yield Finding("mtp-unavailable", "error", f"MTP is asked for, but {obstacle}.", fix)
    elif obstacle and (model.has_mtp or (case.draft and case.draft.is_mtp_drafter)):
        yield Finding("mtp-unavailable", "note", f"MTP cannot be used: {obstacle}.", "Try a newer build.")
    elif obstacle and (model.mtp_layers or model.declared_mtp_layers):
        message = f"MTP cannot be used, and the load may stop on a missing tensor: {obstacle}."
        yield Finding("mtp-head-inconsistent", "warning", message, fix)


def _speculation_slots(case: Situation) -> Iterator[Finding]:
    stages, slots, fix = case.settings.stages, case.run.slots, "Use one slot (-np 1)."
    if slots == 1 or not stages:
        return
    if case.caps.dialect == "ik":
        message = f"ik limits speculation to one slot, and will not start with {slots}."
        yield Finding(
            "mtp-with-slots" if "mtp" in stages else "speculation-with-slots", "error", message, fix
        )
    elif case.ik and "mtp" in stages:
        message = f"With {slots} slots this ik build removes MTP, and runs without it."
        yield Finding("mtp-with-slots", "warning", message, fix)
    elif "mtp" in stages:
        state = " Each slot keeps a copy of the recurrent state for each draft token."
        message = f"MTP with {slots} slots gains on some builds and collapses on others."
        message += state if case.model and case.model.is_recurrent else ""
        yield Finding("mtp-with-slots", "warning", message, "For one user, use one slot (-np 1).")


def _draft_length(case: Situation) -> Iterator[Finding]:
    settings, length = case.settings, case.run.draft_len
    # A probability floor cuts drafts short, so their length is then unknown.
    floor = settings.draft_p_min or (settings.draft_p_min is None and case.caps.dialect != "mainline")
    if not case.model or floor or not {"mtp", "draft"} & set(settings.stages):
        return
    overhead = length * draft_token_cost(case.model, settings, case.profile, case.caps, case.draft)
    needed = break_even_acceptance(length, overhead)
    if needed is None or needed > _RARE_ACCEPTANCE:
        outcome = f"pay only above {needed:.0%} acceptance" if needed else "cost more than they can save"
        yield Finding(
            "speculation-may-slow",
            "warning",
            f"By estimate, drafts of {length} {outcome} here.",
            "Use a smaller drafter or shorter drafts, and let `mtptune sweep` compare them with none.",
        )


def _cpu_drafting(case: Situation) -> Iterator[Finding]:
    if case.settings.drafter_on not in ("cpu", "hybrid") or not case.settings.stages:
        return
    if is_unified(case.profile, case.caps):
        yield Finding(
            "drafter-unified-memory",
            "warning",
            "The CPU and GPU share unified memory, so drafting on the CPU frees nothing and only slows it.",
            "Set drafter_on=gpu.",
        )


def _cache_types(case: Situation) -> Iterator[Finding]:
    run, model = case.run, case.model
    no_v_cache = model and case.ik and model.arch in IK_MLA_ARCHS and run.mla > 1
    if run.v_type not in _UNQUANTISED and not run.flash_attn:
        forced = model and model.arch in NO_FLASH_ATTN_ARCHS
        yield Finding(
            "quantized-v-needs-flash-attn",
            "error",
            f"A {run.v_type} V cache needs flash attention, which is off; the engine will not start.",
            "Use an f16 V cache."
            if forced
            else "Pass the engine's flag `-fa on` (it is not a Python package).",
        )
    cpu_only = no_gpu_reason(case.settings, case.profile, case.caps) or case.settings.gpu_layers == 0
    types = {run.k_type} if no_v_cache else {run.k_type, run.v_type}
    bf16_kernel = types == {"bf16"} and (case.caps.isa is None or "avx512_bf16" in case.caps.isa)
    unsupported = types & ({"q5_0", "q5_1"} | (set() if bf16_kernel else {"bf16"}))
    if case.ik and run.flash_attn and cpu_only and unsupported:
        message = f"ik's flash attention on a CPU aborts at its first use of a {min(unsupported)} cache."
        yield Finding("kv-type-aborts", "error", message, "Use f16, q8_0 or q6_0.")
    if case.on_gpu and run.flash_attn and len(types) > 1 and model and not model.is_mla:
        message = f"Not every GPU build has flash attention for {run.k_type} keys with {run.v_type} values."
        yield Finding("kv-types-differ", "note", message, "Use one type for both.")


def _switched_off(case: Situation) -> Iterator[Finding]:
    if case.profile and case.profile.gpus and case.caps.gpu is False:
        yield Finding(
            "build-without-gpu",
            "warning",
            f"This build cannot use the {case.profile.gpus[0].name or 'GPU'}, so the model runs on the CPU.",
            "Register a build with a GPU back end: `mtptune engines add NAME PATH`.",
        )
    model = case.model
    if model and case.ik and model.arch in IK_MLA_ARCHS and case.run.mla == 0:
        message = "With MLA off, every head is cached: the KV cache is tens of times larger."
        yield Finding("mla-off", "warning", message, "Set mla=3.")


def _drafter_batch(case: Situation) -> Iterator[Finding]:
    ctx = case.run.ctx_per_request
    if drafter_needs_whole_batch(case.settings, case.caps) and (not ctx or case.run.batch < ctx):
        yield Finding(
            "drafter-batch-too-small",
            "warning",
            f"With a draft model, ik aborts on a prompt longer than the batch of {case.run.batch:,} tokens.",
            f"Set the batch (-b) to the context{f', {ctx}' if ctx else ''}.",
        )


CHECKS = (
    _tensor_types,
    _misread_architecture,
    _interleaved_on_gpu,
    _drafter_file,
    _drafter_batch,
    _mtp_head,
    _speculation_slots,
    _draft_length,
    _cpu_drafting,
    _cache_types,
    _switched_off,
)
