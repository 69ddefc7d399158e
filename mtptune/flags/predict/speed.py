"""Decode speed from memory bandwidth: each token reads every active weight once.

The shares below are fitted to published speeds. docs/flags.md lists the data, and benchmarks/prediction.py
measures their error.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import log2

from mtptune.flags.candidate import Candidate
from mtptune.flags.predict.cache_size import cache_size
from mtptune.flags.predict.placement import Placement, place, place_drafter
from mtptune.model.info import ModelInfo, Tensor
from mtptune.probe.profile import Profile

READ_SHARE_OF_PEAK = 0.75  # what a read test gets from the DIMMs' theoretical rate
DENSE_SHARE = 0.86  # what decoding gets from a read test's rate
MOE_LOSS_PER_DOUBLING = 0.08  # experts are small matrices, which more threads share less well
TRELLIS_SHARE = 0.5  # unpacking these types, not reading them, is the limit
# Threads meet after each of a layer's operations. Fitted to SmolLM2-135M, where it is a third of the time.
CPU_LAYER_S = 90e-6
GPU_SHARE = 0.7  # of a card's theoretical rate; assumed, not fitted
GPU_LAYER_S = {False: 25e-6, True: 70e-6}  # launching one layer's kernels, dense and MoE; assumed
CROSS_SOCKET_SHARE = 0.7  # assumed: reports for two sockets differ by a factor of three
PLAIN_BUILD_SHARE = 0.4  # a build without AVX2, on a CPU that has it
USUAL_GPU_OVER_RAM = 5.0  # in bandwidth, where either is unknown; a guess for a desktop
USUAL_THREADS = 8  # where the cores are unknown; a guess
CORE_GBS = 10.0  # what one core is taken to read, where that was not measured; a guess

# The cost of one more token in a verification pass, as a share of a plain pass.
VERIFY_DENSE = 0.10
VERIFY_SLOW_KERNELS = 0.30  # on a CPU, where a small batch is bound by arithmetic; measured on one machine
VERIFY_MOE = 0.40  # each token brings in experts of its own


@dataclass(frozen=True)
class Bandwidth:
    gbs: float
    source: str
    is_peak: bool = False

    def __str__(self) -> str:
        return f"{self.gbs:.4g} GB/s ({self.source})"

    @property
    def read_gbs(self) -> float:
        return self.gbs * (READ_SHARE_OF_PEAK if self.is_peak else 1)


@dataclass(frozen=True)
class Speed:
    """Without speculation."""

    ceiling_tps: float | None
    decode_tps: float | None
    gb_per_token: float
    placement: str  # cpu, gpu or split
    basis: str  # where the bandwidth came from, or what is missing


def ram_bandwidth(c: Candidate) -> Bandwidth | None:
    if (profile := c.machine) is None:
        return None
    memory, node = profile.memory, c.pinned_node
    if node and node.read_gbs:
        return Bandwidth(node.read_gbs, f"measured on node {node.id}")
    parts = max(1, len(c.setup.nodes)) if node or c.settings.numa == "isolate" else 1
    if memory.read_gbs:
        return Bandwidth(
            memory.read_gbs / parts, "stated in the profile" if profile.source == "published" else "measured"
        )
    if peak := memory.peak_gbs or memory.peak_likely_gbs:
        return Bandwidth(
            peak / parts, "theoretical peak" if memory.peak_gbs else "guessed peak", is_peak=True
        )
    return None


def cpu_share(*, is_moe: bool, threads: int, trellis: float = 0.0, sockets: int = 1) -> float:
    """The share of the read bandwidth that decoding gets. `trellis` is the share of bytes in those types."""
    share = DENSE_SHARE / (1 + MOE_LOSS_PER_DOUBLING * log2(threads) * is_moe)
    return share / (1 - trellis + trellis / TRELLIS_SHARE) * (CROSS_SOCKET_SHARE if sockets > 1 else 1)


def estimate_speed(c: Candidate, *, bandwidth: Bandwidth | None = None, filled: int = 0) -> Speed:
    """`bandwidth` replaces the profile's RAM figure, and `filled` is the tokens already in the context."""
    c = c.changed(spec=None)
    model, placement = c.known_model, place(c)
    host, gpu = _gb_read(model, placement, with_head=False)
    host_cache, gpu_cache = _cache_gb(c, filled)
    host, gpu = host + host_cache, gpu + gpu_cache
    unknown = Speed(None, None, host + gpu, placement.kind, "the file holds no weights")
    least_s = likely_s = 0.0
    basis, gpu_layers = [], sum(layer < model.n_layers for layer in placement.gpu_blocks)
    if host:
        if not (ram := bandwidth or ram_bandwidth(c)):
            return replace(unknown, basis="the bandwidth of the RAM is unknown")
        least_s += host / ram.gbs
        likely_s += host / _decode_gbs(ram, c)
        likely_s += (model.n_layers - gpu_layers) * CPU_LAYER_S
        basis.append(f"RAM at {ram}")
    if gpu:
        if c.uses_rpc:
            return replace(unknown, basis="the speed of the --rpc devices is unknown")
        if not (card := _gpu_gbs(c)):
            return replace(unknown, basis="the bandwidth of the GPU is unknown")
        least_s += gpu / card
        likely_s += gpu / (card * GPU_SHARE) + gpu_layers * GPU_LAYER_S[model.is_moe]
        basis.append(f"GPU at {card:.0f} GB/s (theoretical peak)")
    return (
        Speed(1 / least_s, 1 / likely_s, host + gpu, placement.kind, ", ".join(basis)) if basis else unknown
    )


def drafting_cost(c: Candidate) -> float:
    """Of drafting one token, as a share of a plain pass."""
    model, placement, ram, card = c.known_model, place(c), ram_bandwidth(c), _gpu_gbs(c)
    gpu_faster = card / ram.read_gbs if card and ram else USUAL_GPU_OVER_RAM

    def cost(read: tuple[float, float]) -> float:
        return read[0] + read[1] / gpu_faster

    plain = cost(_gb_read(model, placement, with_head=False))
    drafting = 0.0
    if (draft := c.draft) and c.drafts_from_file:
        drafting = cost(_gb_read(draft, place_drafter(c), with_head=draft.is_mtp_drafter))
        drafting /= c.block_draft_len or 1
    elif c.drafts_from_head:
        # The head runs one block, and then the model's own output matrix.
        head = cost(_gb_read(model, placement, with_head=True)) - plain
        output = model.output_tensor
        output_gb = output.size_bytes / 1e9 if output else 0
        drafting = head / len(model.mtp_layers) + cost(
            (0, output_gb) if output in placement.gpu else (output_gb, 0)
        )
    return drafting / plain if plain else 0


def draft_token_cost(c: Candidate) -> float:
    """What one draft token adds to a pass, as a share of a plain pass: drafting it, and verifying it."""
    usual = VERIFY_MOE if c.known_model.is_moe else VERIFY_DENSE
    is_slow = c.traits.slow_small_batches and place(c).kind == "cpu"
    return drafting_cost(c) + max(usual, VERIFY_SLOW_KERNELS * is_slow)


def _gb_read(model: ModelInfo, placement: Placement, *, with_head: bool) -> tuple[float, float]:
    """Read for one token from RAM, and from VRAM."""

    def total(tensors: Iterable[Tensor]) -> float:
        return (
            sum(model.bytes_read(each) for each in tensors if with_head or not model.in_mtp_head(each)) / 1e9
        )

    tied_copy = model.output_tensor if model.output_tensor in placement.gpu else None
    return total(tensor for tensor in placement.host if tensor is not tied_copy), total(placement.gpu)


def _cache_gb(c: Candidate, filled: int) -> tuple[float, float]:
    """Attention reads the filled part of the cache for each token."""
    cache = cache_size(c.known_model, replace(c.run, ctx=filled, slots=1), c.build)
    if cache is None:
        return 0, 0
    layers = set(range(c.known_model.n_layers))
    on_gpu = layers & place(c).gpu_blocks if c.settings.kv_offload is not False else set()
    return cache.kv_bytes(layers - on_gpu) / 1e9, cache.kv_bytes(on_gpu) / 1e9


def _gpu_gbs(c: Candidate) -> float | None:
    """Cards take turns, each reading the weights that it holds."""
    ram_gbs = c.machine.memory.peak_gbs if c.machine else None
    rates = [card.gpu.peak_gbs or (ram_gbs if card.gpu.unified else None) or 0 for card in c.cards]
    if not rates or not all(rates):
        return None
    sizes = place(c).by_card(c.known_model.bytes_read)
    if not any(sizes):
        return rates[0]
    return sum(sizes) / sum(size / rate for size, rate in zip(sizes, rates, strict=True))


def _decode_gbs(ram: Bandwidth, c: Candidate) -> float:
    model, settings, profile, cores = c.known_model, c.settings, c.machine or Profile(), c.fast_cores
    threads = min(settings.threads or cores, cores) if cores else settings.threads or USUAL_THREADS
    gbs = ram.read_gbs
    if cores and threads < cores:
        curve = [point for point in profile.memory.read_by_threads if point.threads <= threads]
        nearest = max(curve, key=lambda point: point.threads, default=None)
        gbs = min(
            gbs, threads * (nearest.read_gbs / nearest.threads if nearest else max(CORE_GBS, gbs / cores))
        )
    if ram.gbs == profile.memory.read_gbs and profile.memory.typical_gbs:
        gbs *= min(1, profile.memory.typical_gbs / ram.gbs)  # decoding lasts, so it gets the usual rate
    trellis = sum(size for name, size in model.type_bytes.items() if name.endswith("_KT"))
    one_node = settings.numa == "isolate" or settings.numa_node is not None
    gbs *= cpu_share(
        is_moe=model.is_moe,
        threads=threads,
        trellis=trellis / max(1, model.type_bytes.total()),
        sockets=1 if one_node else profile.cpu.sockets or 1,
    )
    plain_build = "avx2" in profile.cpu.isa and "avx2" not in (c.setup.isa or ())
    return gbs * (PLAIN_BUILD_SHARE if plain_build else 1)
