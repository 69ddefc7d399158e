"""What goes on the GPU: layers, experts and the drafter."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.commands.rendering import render
from mtptune.flags.predict.memory import estimate_memory
from mtptune.flags.predict.placement import expert_layers
from mtptune.flags.propose.builder import Plan
from mtptune.flags.rules.inert import inert_reason
from mtptune.flags.setup import (
    VRAM_RESERVE_MIB,
    is_unified,
    offload_gpus,
    size_text,
    uses_gpu,
    uses_rpc,
    vram_budget_mib,
)
from mtptune.flags.tables.settings import Settings
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Profile

_RESERVE = f"{size_text(VRAM_RESERVE_MIB)} a card in reserve"


@dataclass(frozen=True)
class DrafterPlace:
    drafter_on: str
    vram_mib: float | None
    frees_mib: float  # against drafting on the GPU


def drafter_places(
    model: ModelInfo, settings: Settings, profile: Profile, caps: Capabilities, draft: ModelInfo | None = None
) -> list[DrafterPlace]:
    """What each value of `drafter_on` frees. Empty where there is no choice to make."""
    if inert_reason("drafter_on", settings, model, profile, caps) or not uses_gpu(settings, profile, caps):
        return []
    needs = {
        where: estimate_memory(model, settings.replace(drafter_on=where), profile, caps, draft)
        for where in _expressible(model, settings, caps, draft)
    }
    return [
        DrafterPlace(
            where, need.vram_mib, 0 if need.unified else needs["gpu"].known_vram_mib - need.known_vram_mib
        )
        for where, need in needs.items()
    ]


def _expressible(
    model: ModelInfo, settings: Settings, caps: Capabilities, draft: ModelInfo | None
) -> list[str]:
    def works(where: str) -> bool:
        trial, path = settings.replace(drafter_on=where), str(draft.path) if draft else None
        return "drafter_on" not in render(trial, caps, model="", draft=path, model_info=model).unsupported

    return ["gpu", *filter(works, ("hybrid", "cpu"))]


def choose_offload(plan: Plan) -> None:
    if plan.leave_if_inert("gpu_layers"):
        for name in ("cpu_moe", "kv_offload", "drafter_on"):
            plan.leave_if_inert(name)
        return
    plan.leave("kv_offload", "Each layer's cache is fastest beside its weights, which is the default.")
    if uses_rpc(plan.settings):
        _choose_remote_layers(plan)
        return
    if plan.settings.gpu_layers != 0:
        unified = is_unified(plan.profile, plan.caps)
        why = "the GPU shares the machine's memory" if unified else f"they fit in VRAM with {_RESERVE}"
        plan.choose("gpu_layers", plan.model.n_blocks + 1, f"Every layer: {why}.")
    if not plan.leave_if_inert("cpu_moe"):
        plan.leave("cpu_moe", "The experts fit on the GPU.")
    _choose_drafter_place(plan)
    if vram_budget_mib(plan.profile, plan.caps) is not None:
        _fit_vram(plan)
    elif not is_unified(plan.profile, plan.caps):
        plan.choose(
            "gpu_layers",
            plan.model.n_blocks + 1,
            "Every layer. The VRAM is unknown: lower this if the load fails.",
        )
        if plan.model.is_moe:
            plan.leave("cpu_moe", "The VRAM is unknown: set cpu_moe=all if the load fails.")


def _choose_remote_layers(plan: Plan) -> None:
    total = plan.model.n_blocks + 1
    unknown = "The memory of the --rpc devices is unknown"
    plan.leave("cpu_moe", f"{unknown}, so where experts go is your choice.")
    if not plan.leave_if_inert("drafter_on") and not offload_gpus(plan.profile, plan.caps):
        plan.choose("drafter_on", "cpu", "Each draft token would otherwise wait for the network.")
    plan.choose("gpu_layers", total, f"Every layer. {unknown}: lower this if the load fails.")
    if not offload_gpus(plan.profile, plan.caps) and plan.memory(gpu_layers=0).fits_ram is False:
        count = _first(total, lambda layers: plan.memory(gpu_layers=layers).fits_ram is not False)
        plan.choose("gpu_layers", count, f"The {count} of {total} layers for which this machine has no room.")


def _choose_drafter_place(plan: Plan) -> None:
    if plan.leave_if_inert("drafter_on"):
        return
    if is_unified(plan.profile, plan.caps):
        plan.choose(
            "drafter_on", "gpu", "Unified memory gains nothing from drafting on the CPU: it frees no memory."
        )
        return
    plan.choose("drafter_on", "gpu", "Drafting is fastest beside the model.")
    # Slower drafting costs less than reading whole layers of a dense model from RAM.
    if plan.model.is_moe or plan.memory().fits_vram is not False:
        return
    on_gpu = plan.memory().known_vram_mib
    for where in _expressible(plan.model, plan.settings, plan.caps, plan.draft)[1:]:
        if (memory := plan.memory(drafter_on=where)).fits_vram:
            freed = size_text(on_gpu - memory.known_vram_mib)
            plan.choose(
                "drafter_on", where, f"It frees {freed} of VRAM, which lets every layer stay on the GPU."
            )
            return


def _first(count: int, holds: Callable[[int], bool]) -> int:
    """The least number below `count` for which `holds`, or `count`."""
    return bisect_left(range(count), True, key=holds)


def _fit_vram(plan: Plan) -> None:
    """Experts leave the GPU first: each token reads few of them."""

    def fits(**changes: int | str) -> bool:
        memory = plan.memory(**changes)
        # A cache of unknown size gets a quarter of the VRAM.
        share = 1 if memory.vram_mib is not None else 0.75
        return memory.known_vram_mib <= share * (memory.vram_budget_mib or 0)

    if fits():
        return
    model = plan.model
    if model.is_moe:
        layers = len(expert_layers(model, plan.caps))
        count = _first(layers, lambda number: fits(cpu_moe=number))
        if count < layers:
            why = f"The experts of {count} layers stay in RAM, so that the rest fits with {_RESERVE}."
            plan.choose("cpu_moe", count, why)
        else:
            plan.choose(
                "cpu_moe", "all", "The VRAM has no room for experts, and each token reads only a few."
            )
        plan.choose("gpu_layers", model.n_blocks + 1, "Every layer, less the experts that stay in RAM.")
    if not fits():
        total = model.n_blocks + 1
        count = total - _first(total, lambda fewer: fits(gpu_layers=total - fewer))
        plan.choose("gpu_layers", count, f"{count} of {total} layers fit in VRAM with {_RESERVE}.")


def choose_gpu_batch(plan: Plan) -> None:
    """Weights in RAM cross the bus once for each micro-batch of a prompt."""
    size = min(2048, plan.settings.ctx or 2048)
    if not plan.settings.cpu_moe or not plan.settings.gpu_layers or (plan.fixed.batch or size) < size:
        return
    if plan.memory(cpu_moe="all", batch=size, ubatch=size).fits_vram and not plan.is_fixed("ubatch"):
        if (plan.settings.batch or 0) <= size:
            plan.choose("batch", size, "As large as the micro-batch, which it caps.")
        plan.choose(
            "ubatch", size, "Experts in RAM cross the bus once a micro-batch, so large ones speed up prompts."
        )
        _fit_vram(plan)
