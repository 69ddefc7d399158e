"""How much RAM and VRAM a launch needs, and whether the machine has it."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from mtptune.core.text import MIB
from mtptune.flags.candidate import Candidate, remembered
from mtptune.flags.capabilities import Capabilities
from mtptune.flags.predict.cache_size import Cache, cache_size
from mtptune.flags.predict.placement import Placement, place, place_drafter, total_bytes
from mtptune.flags.predict.repack import is_mapped, repacked
from mtptune.flags.with_defaults import Effective
from mtptune.model.info import ModelInfo

_PROCESS_MIB = 64  # the server's code, vocabulary and threads; a guess


@dataclass(frozen=True)
class Memory:
    """In MiB. `ram_mib` and `vram_mib` are None where the size of a cache on that side is unknown."""

    weights_mib: float | None
    kv_mib: float | None  # the model's own attention cache
    ram_mib: float | None
    vram_mib: float | None
    state_mib: float | None  # recurrent state, with its snapshots
    drafter_mib: float | None  # a draft file's weights and cache, or an MTP head's cache
    compute_mib: float  # a rough allowance
    host_weights_mib: float  # what mlock has to lock
    private_mib: float  # weights that are not backed by the file, and so cannot be dropped from RAM
    known_ram_mib: float  # lower bounds, for when a cache is unknown
    known_vram_mib: float
    ram_budget_mib: float | None
    vram_budget_mib: float | None
    placement: str  # cpu, gpu or split
    unified: bool

    @property
    def fits_ram(self) -> bool | None:
        if self.unified:
            complete = None not in (self.ram_mib, self.vram_mib)
            return _fits(self.known_ram_mib + self.known_vram_mib, complete, self.ram_budget_mib)
        return _fits(self.known_ram_mib, self.ram_mib is not None, self.ram_budget_mib)

    @property
    def fits_vram(self) -> bool | None:
        if self.unified or self.vram_mib == 0:
            return True
        return _fits(self.known_vram_mib, self.vram_mib is not None, self.vram_budget_mib)

    @property
    def fits(self) -> bool | None:
        sides = (self.fits_ram, self.fits_vram)
        return False if False in sides else None if None in sides else True

    def to_json(self) -> dict[str, Any]:
        shown = {key: value for key, value in asdict(self).items() if not key.startswith("known_")}
        rounded = {
            key: round(value, 2) if isinstance(value, float) else value for key, value in shown.items()
        }
        return rounded | {"fits": self.fits}


def _fits(needed: float, complete: bool, budget: float | None) -> bool | None:
    if budget is not None and needed > budget:
        return False
    return True if complete and budget is not None else None


@dataclass
class _Tally:
    """Bytes on each side, keyed by whether the side is the GPU."""

    sizes: dict[bool, float]
    unknown: set[bool]
    kv_offload: bool

    def add(self, size: float, on_gpu: bool) -> float:
        self.sizes[on_gpu] += size
        return size

    def add_weights(self, placement: Placement) -> float:
        return self.add(total_bytes(placement.host), False) + self.add(total_bytes(placement.gpu), True)

    def add_cache(self, sizes: dict[int, float], blocks: frozenset[int]) -> float:
        return sum(self.add(size, self.kv_offload and layer in blocks) for layer, size in sizes.items())

    def add_unknown_cache(self, placement: Placement) -> None:
        on_gpu = self.kv_offload and bool(placement.gpu_blocks)
        self.unknown |= {on_gpu, on_gpu and 0 in placement.gpu_blocks}

    def mib(self, on_gpu: bool) -> float | None:
        return None if on_gpu in self.unknown else self.sizes[on_gpu] / MIB


@remembered
def estimate_memory(c: Candidate) -> Memory:
    model, settings, run, caps = c.known_model, c.settings, c.run, c.build
    placement, head = place(c), c.drafts_from_head
    tally = _Tally({False: _PROCESS_MIB * MIB, True: 0}, set(), settings.kv_offload is not False)

    tally.add_weights(placement)
    mapped = is_mapped(c)
    host_weights = total_bytes(placement.host) + tally.add(_tied_copy_bytes(model, placement, mapped), False)
    private = host_weights
    if mapped:
        # Mainline keeps the mapped original beside each repacked copy.
        private = tally.add(total_bytes(repacked(c)) if run.repack else 0, False)
    compute = tally.add(_compute_bytes(model, run) * (2 if head else 1), bool(placement.gpu))
    if head and c.traits.mtp_in_main_context:
        compute += tally.add(mtp_output_bytes(model, run.batch), False)

    kv = state = drafter = None
    if cache := cache_size(model, run, caps):
        own_layers = model.n_blocks if head and c.traits.mtp_in_main_context else model.n_layers
        kv = tally.add_cache(_layers(cache, range(own_layers)), placement.gpu_blocks)
        state = _add_state(tally, cache, c)
        head_cache = head and cache_size(model, _drafter_run(c), caps)
        drafter = (
            tally.add_cache(_layers(head_cache, model.mtp_layers), placement.gpu_blocks) if head_cache else 0
        )
    else:
        tally.add_unknown_cache(placement)
    if (draft := c.draft) and c.drafts_from_file:
        own = place_drafter(c)
        host_weights += total_bytes(own.host)
        compute += tally.add(_compute_bytes(draft, run), bool(own.gpu))
        drafter = _add_drafter(tally, draft, own, _drafter_run(c), caps)

    return Memory(
        weights_mib=total_bytes({*placement.host, *placement.gpu}) / MIB,
        kv_mib=_mib(kv),
        ram_mib=tally.mib(False),
        vram_mib=tally.mib(True),
        state_mib=_mib(state),
        drafter_mib=_mib(drafter),
        compute_mib=compute / MIB,
        host_weights_mib=host_weights / MIB,
        private_mib=private / MIB,
        known_ram_mib=tally.sizes[False] / MIB,
        known_vram_mib=tally.sizes[True] / MIB,
        ram_budget_mib=c.ram_budget_mib,
        vram_budget_mib=None if c.uses_rpc else c.setup.vram_budget_mib,
        placement=placement.kind,
        unified=c.setup.is_unified and not c.uses_rpc,
    )


def mtp_output_bytes(model: ModelInfo, batch: int) -> int:
    """With an MTP head, ik keeps logits and hidden states for a whole batch in RAM."""
    return 4 * batch * (model.n_vocab + model.number("embedding_length"))


def _tied_copy_bytes(model: ModelInfo, placement: Placement, mapped: bool) -> int:
    """A tied embedding table is loaded again as the output matrix, unless both can share the mapping."""
    output = model.output_tensor
    return (
        output.size_bytes if output and output.is_lookup and not mapped and output not in placement.gpu else 0
    )


def _mib(size: float | None) -> float | None:
    return None if size is None else size / MIB


def _layers(cache: Cache, layers: range | tuple[int, ...]) -> dict[int, float]:
    return {layer: size for layer, size in cache.kv.items() if layer in layers}


def _drafter_run(c: Candidate) -> Effective:
    return c.run if c.traits.has_draft_params else replace(c.run, k_type="f16", v_type="f16")


def _add_state(tally: _Tally, cache: Cache, c: Candidate) -> float:
    """Recurrent state cannot be rewound, so speculation keeps a copy of it for each draft position."""
    placement, whole = place(c), c.traits.saves_whole_states
    state = tally.add_cache(cache.state, placement.gpu_blocks)
    if not any(whole or kind.snapshots_state for kind in c.settings.drafters):
        return state
    if c.settings.drafter_on in ("cpu", "hybrid") and placement.gpu and c.build.keeps_snapshots_in_ram:
        return state + tally.add(state * (1 if whole else c.run.draft_len), False)
    snapshots = {layer: size * c.run.draft_len for layer, size in cache.state.items()}
    return state + tally.add_cache(snapshots, placement.gpu_blocks)


def _add_drafter(
    tally: _Tally, draft: ModelInfo, placement: Placement, run: Effective, caps: Capabilities
) -> float | None:
    weights = tally.add_weights(placement)
    cache = cache_size(draft, run, caps)
    if cache is None:
        tally.add_unknown_cache(placement)
        return None
    if draft.is_mtp_drafter:
        return weights + tally.add_cache(_layers(cache, draft.mtp_layers), placement.gpu_blocks)
    return weights + tally.add_cache(
        _layers(cache, range(draft.n_layers)) | cache.state, placement.gpu_blocks
    )


def _compute_bytes(model: ModelInfo, run: Effective) -> float:
    """The widest step of one micro-batch, in f32: the logits, the feed-forward layer, or attention."""
    width, ctx = model.number("embedding_length"), run.ctx or 0
    experts = model.number("expert_used_count") * (model.number("expert_feed_forward_length") + width)
    feed_forward = 3 * max(model.number("feed_forward_length"), experts)
    attention = ctx * (1 if run.flash_attn else 1 + model.number("attention.head_count"))
    return 4 * min(run.ubatch, ctx or run.ubatch) * (max(model.n_vocab, feed_forward + attention) + 2 * width)
