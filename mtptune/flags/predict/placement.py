"""Which weights the engine puts on a GPU and which it leaves in RAM."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.predict.overrides import read_rules
from mtptune.flags.setup import uses_gpu
from mtptune.flags.tables.settings import LOOKUP_KINDS, Settings
from mtptune.flags.with_defaults import extra_values
from mtptune.model.info import ModelInfo, Tensor
from mtptune.probe.profile import Profile


@dataclass(frozen=True)
class Placement:
    host: tuple[Tensor, ...]
    gpu: tuple[Tensor, ...]  # a tied embedding table is in both
    gpu_blocks: frozenset[int]  # a block's cache stays with it, wherever overrides send its weights
    overridden: bool  # a rule keeps some of an offloaded block's weights in RAM

    @property
    def kind(self) -> str:
        if not self.gpu:
            return "cpu"
        return "gpu" if all(tensor.layer is None for tensor in self.host) else "split"


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size_bytes for tensor in tensors)


def drafts_from_file(settings: Settings, model: ModelInfo | None, draft: ModelInfo | None) -> bool:
    if draft is None:
        return False
    if draft.is_mtp_drafter:
        return "mtp" in settings.stages and not (model and model.has_mtp)
    return any(stage != "mtp" and not stage.startswith(LOOKUP_KINDS) for stage in settings.stages)


def drafts_from_head(settings: Settings, model: ModelInfo) -> bool:
    return "mtp" in settings.stages and model.has_mtp


def can_keep_snapshots_in_ram(caps: Capabilities) -> bool:
    """Snapshots of recurrent state, to which a rejected draft rolls back."""
    return caps.family == "ik" or caps.has("--cpu-mtp")


def expert_layers(model: ModelInfo, caps: Capabilities) -> list[int]:
    """Layers in the order in which a rising `cpu_moe` takes their experts."""
    if caps.family != "ik":
        return list(range(model.n_blocks))
    layers = {tensor.layer for tensor in model.tensors if tensor.is_expert}
    return [layer for layer in reversed(range(model.n_layers)) if layer in layers]


def place(model: ModelInfo, settings: Settings, profile: Profile | None, caps: Capabilities) -> Placement:
    head_in_use = drafts_from_head(settings, model)
    # Of the four dialects, only 9222 loads an MTP head that it will not use.
    keep_head = head_in_use or model.is_mtp_drafter or caps.dialect == "mainline-9222"
    loaded = [tensor for tensor in model.tensors if keep_head or not model.in_mtp_head(tensor)]
    if not uses_gpu(settings, profile, caps):
        return Placement(tuple(loaded), (), frozenset(), False)

    blocks, output_on_gpu = _offloaded(model, settings, caps)
    cpu_experts = set(
        expert_layers(model, caps)[: None if settings.cpu_moe == "all" else settings.cpu_moe or 0]
    )
    rules = _override_rules(settings)
    host: list[Tensor] = []
    gpu: list[Tensor] = []
    overridden = False
    for tensor in loaded:
        by_layer = (
            tensor.layer in blocks if tensor.layer is not None else output_on_gpu and not tensor.is_lookup
        )
        kept_back = (tensor.is_expert and tensor.layer in cpu_experts) or (
            head_in_use and model.in_mtp_head(tensor) and _head_part_in_ram(tensor, settings, model, caps)
        )
        on_gpu = next(
            (to_gpu for rule, to_gpu in rules if rule.search(tensor.name)), by_layer and not kept_back
        )
        overridden |= by_layer and not on_gpu
        (gpu if on_gpu else host).append(tensor)
        if tensor is model.output_tensor and output_on_gpu and tensor.is_lookup and not on_gpu:
            gpu.append(tensor)
    return Placement(tuple(host), tuple(gpu), blocks, overridden)


def place_drafter(
    draft: ModelInfo, settings: Settings, profile: Profile | None, caps: Capabilities
) -> Placement:
    on_cpu = settings.drafter_on == "cpu" or not uses_gpu(settings, profile, caps)
    own = Settings(
        gpu_layers=0 if on_cpu else None, cpu_moe="all" if settings.drafter_on == "hybrid" else None
    )
    return place(draft, own, profile, caps)


def _offloaded(model: ModelInfo, settings: Settings, caps: Capabilities) -> tuple[frozenset[int], bool]:
    """The last blocks go first. Mainline counts the output layer before them, and ik after."""
    total = model.n_blocks
    count = total + 1 if settings.gpu_layers is None else settings.gpu_layers
    if caps.family == "ik":
        return frozenset(range(max(0, total - count), total)), count > total
    return frozenset(range(max(0, total - count + 1), total)), True


def _head_part_in_ram(tensor: Tensor, settings: Settings, model: ModelInfo, caps: Capabilities) -> bool:
    if settings.drafter_on == "hybrid":
        return tensor.is_expert and not (model.is_recurrent and can_keep_snapshots_in_ram(caps))
    return settings.drafter_on == "cpu"


def _override_rules(settings: Settings) -> list[tuple[re.Pattern[str], bool]]:
    """Each usable -ot pattern, and whether it names a GPU."""
    rules = (
        rule for value in extra_values(settings, "-ot", "--override-tensor") for rule in read_rules(value)
    )
    return [(rule.regex, not rule.to_host) for rule in rules if rule.regex]
