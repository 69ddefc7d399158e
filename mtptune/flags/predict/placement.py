"""Which weights the engine puts on a GPU and which it leaves in RAM."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from mtptune.flags.candidate import Candidate, remembered
from mtptune.flags.predict.overrides import overrides_in
from mtptune.flags.tables.settings import Settings
from mtptune.model.info import Tensor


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


def expert_layers(c: Candidate) -> list[int]:
    """Layers in the order in which a rising `cpu_moe` takes their experts."""
    model = c.known_model
    if not c.traits.moves_last_experts_first:
        return list(range(model.n_blocks))
    layers = {tensor.layer for tensor in model.tensors if tensor.is_expert}
    return [layer for layer in reversed(range(model.n_layers)) if layer in layers]


@remembered
def place(c: Candidate) -> Placement:
    model, cpu_moe, head_in_use = c.known_model, c.settings.cpu_moe, c.drafts_from_head
    keep_head = head_in_use or model.is_mtp_drafter or c.traits.loads_idle_mtp_head
    loaded = [tensor for tensor in model.tensors if keep_head or not model.in_mtp_head(tensor)]
    if not c.uses_gpu:
        return Placement(tuple(loaded), (), frozenset(), False)

    blocks, output_on_gpu = _offloaded(c)
    cpu_experts = set(expert_layers(c)[: None if cpu_moe == "all" else cpu_moe or 0])
    rules = [(rule.regex, not rule.to_host) for rule in overrides_in(c.extra) if rule.regex]
    host: list[Tensor] = []
    gpu: list[Tensor] = []
    overridden = False
    for tensor in loaded:
        by_layer = (
            tensor.layer in blocks if tensor.layer is not None else output_on_gpu and not tensor.is_lookup
        )
        kept_back = (tensor.is_expert and tensor.layer in cpu_experts) or (
            head_in_use and model.in_mtp_head(tensor) and _head_part_in_ram(tensor, c)
        )
        on_gpu = next(
            (to_gpu for rule, to_gpu in rules if rule.search(tensor.name)), by_layer and not kept_back
        )
        overridden |= by_layer and not on_gpu
        (gpu if on_gpu else host).append(tensor)
        if tensor is model.output_tensor and output_on_gpu and tensor.is_lookup and not on_gpu:
            gpu.append(tensor)
    return Placement(tuple(host), tuple(gpu), blocks, overridden)


def place_drafter(c: Candidate) -> Placement:
    where = c.settings.drafter_on
    own = Settings(
        gpu_layers=0 if where == "cpu" or not c.uses_gpu else None,
        cpu_moe="all" if where == "hybrid" else None,
    )
    return place(Candidate(replace(c.setup, model=c.draft, draft=None), own))


def _offloaded(c: Candidate) -> tuple[frozenset[int], bool]:
    """The blocks on a GPU, of which the last go first, and whether the output layer is there."""
    total = c.known_model.n_blocks
    count = total + 1 if c.settings.gpu_layers is None else c.settings.gpu_layers
    if c.traits.offloads_output_first:
        return frozenset(range(max(0, total - count + 1), total)), True
    return frozenset(range(max(0, total - count), total)), count > total


def _head_part_in_ram(tensor: Tensor, c: Candidate) -> bool:
    if c.settings.drafter_on == "hybrid":
        return tensor.is_expert and not (c.known_model.is_recurrent and c.build.keeps_snapshots_in_ram)
    return c.settings.drafter_on == "cpu"
