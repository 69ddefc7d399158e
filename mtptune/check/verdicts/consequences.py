"""Tracing each hazard back to the flag that causes it."""

from mtptune.check.verdicts.case import Case, Item
from mtptune.core.findings import Finding, merge_findings
from mtptune.flags.commands.argv import Words
from mtptune.flags.rules.judge import hazards
from mtptune.flags.setup import fast_cores


def judge_hazards(case: Case) -> list[Finding]:
    settings = case.settings
    found = hazards(settings, case.model, case.profile, case.caps, case.draft)
    if case.no_gpu and case.doubts_no_gpu:  # and what would go wrong on the machine that has the GPU
        found = list(merge_findings(found, hazards(settings, case.model, None, case.caps, case.draft)))
    for finding in found:
        if remedy := _REMEDIES.get(finding.id):
            remedy(case)
    # With the drafter's file out of reach, the checks on a model's own head would mislead.
    blind = "-md" in case.flags and case.draft is None
    return [finding for finding in found if not (blind and finding.id == "mtp-unavailable")]


def _harm(items: list[Item], why: str, value: str | None) -> None:
    """Give the flags a new value, or leave them as they are for the user to decide."""
    for item in items:
        item.judge("harmful", why, None if value is None else [(item.now[0][0], value)])


def _slots(case: Case) -> None:
    if case.ik:
        _harm(case.named("-np"), "with more than one slot, ik drops speculation or refuses to start", "1")


def _quantized_v(case: Case) -> None:
    switches = case.named("-fa", "-no-fa")
    if case.settings.flash_attn is False and all(item.undecided for item in switches):
        for item in switches:
            item.judge("harmful", "a quantized V cache needs flash attention", [("-fa", "on")])
    else:
        _harm(case.named("-ctv"), "it needs flash attention, which this model cannot use", "f16")


def _kv_type(case: Case) -> None:
    items = [item for item in case.named("-ctk", "-ctv") if item.value in ("q5_0", "q5_1", "bf16")]
    for item in items:
        nearest = "f16" if item.value == "bf16" else "q6_0"
        _harm(
            [item],
            "ik's flash attention on a CPU aborts on this type",
            None if case.doubts_no_gpu else nearest,
        )


def _threads(case: Case) -> None:
    cores = fast_cores(case.settings, case.profile) if case.profile else None
    if case.settings.threads:
        why = f"this machine lets the server use {cores} physical performance cores"
        _harm(case.named("-t"), why, None if case.elsewhere else str(cores))


def _odd_threads(case: Case) -> None:
    items = [
        item for item in case.named("-t", "-tb") if item.value[-1:] in tuple("13579") and len(item.value) > 1
    ]
    _harm(items, "an odd count divides the work unevenly", None)


def _mlock(case: Case) -> None:
    why = "the locked-memory limit is below the weights' size, so the lock fails; raise it with ulimit -l"
    for item in case.named("--mlock") + [i for i in case.named("--load-mode") if "mlock" in i.value]:
        item.judge("inert", why)


def _repack_memory(case: Case) -> None:
    for item in case.named("-rtr", "--repack"):
        off: list[Words] = [] if case.ik else [("--no-repack",)]
        item.judge("harmful", "the repacked weights cannot be paged out, and do not fit in RAM", off)


def _repack_with_gpu(case: Case) -> None:
    why = "it keeps large batches off the GPU, so prompts can slow sharply while decoding gains a little"
    _harm(
        case.named("-rtr"), f"{why}; it also turns mmap off, so the weights on the CPU must fit in RAM", None
    )


def _mla_off(case: Case) -> None:
    _harm(case.named("-mla"), "without MLA the KV cache is tens of times larger", "3")


_REMEDIES = {
    "mtp-with-slots": _slots,
    "speculation-with-slots": _slots,
    "quantized-v-needs-flash-attn": _quantized_v,
    "kv-type-aborts": _kv_type,
    "too-many-threads": _threads,
    "odd-thread-count": _odd_threads,
    "mlock-limit": _mlock,
    "repack-memory": _repack_memory,
    "repack-with-gpu": _repack_with_gpu,
    "mla-off": _mla_off,
}


def judge_unread_model(case: Case) -> None:
    """What can be said of a model from its name alone."""
    hints = case.hints
    if hints.shard and hints.shard[0] != 1:
        message = (
            f"The model is named by shard {hints.shard[0]} of {hints.shard[1]}; the engine needs the first."
        )
        case.report("not-first-shard", "error", message, "Name the file with -00001-of- in it.")
    for item in case.named("-m"):
        if item.undecided and case.model:
            item.why = f"{case.model.arch}, {case.model.quant}: {', '.join(case.model.traits)}"
        elif item.undecided:
            shard = f"; by its name, shard {hints.shard[0]} of {hints.shard[1]}" if hints.shard else ""
            only_ik = (
                f"; by its name it holds {hints.ik_only_type}, which only ik loads"
                if hints.ik_only_type
                else ""
            )
            item.why = f"the model file, which could not be read{shard}{only_ik}"
    if not case.model and hints.ik_only_type and not case.ik:
        message = f"By its name the model holds {hints.ik_only_type} tensors, which only ik_llama.cpp reads."
        case.report(
            "tensor-type-unsupported", "warning", message, "Use --engine ik, or another quantisation."
        )
    if not case.model and "--mlock" in case.flags:
        raised = case.profile and case.profile.memory.memlock_unlimited
        for item in case.named("--mlock"):
            need = "which is unlimited for this command" if raised else "which must be at least their size"
            item.why = (
                item.why or f"locks the weights in RAM, within the locked-memory limit (ulimit -l), {need}"
            )
