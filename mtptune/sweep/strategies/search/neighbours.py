"""The changes worth trying from a configuration, grouped by the choice that they are about."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mtptune.flags.predict.memory import estimate_memory
from mtptune.flags.predict.speculation import MAX_DRAFT_LEN
from mtptune.flags.rules.judge import idle_reason
from mtptune.flags.tables.settings import PLACEMENT, SPEC_SETTINGS, TABLE
from mtptune.sweep.measure.config import Config
from mtptune.sweep.samples.objective import Objective
from mtptune.sweep.steps.space import Space

Changes = Iterator[dict[str, Any]]

LONGER_DRAFT_SHARE = 0.5  # of drafted tokens; with fewer accepted, drafts are more likely too long; a guess
# Of the present bandwidth; threads that the probe saw read less cannot decode faster; a guess.
STARVED_SHARE = 0.8
SMALLEST_UBATCH, LARGEST_UBATCH = 64, 8192  # the range seen in reports
SMALLEST_UBATCH_FOR_ROOM = 128  # below it little memory is left to save
_TRIED = sorted(
    ((name, row.tries) for name, row in TABLE.items() if row.tries), key=lambda pair: pair[1].rank
)
STEPWISE = {name for name, tries in _TRIED if tries.is_stepwise}


def moves(
    space: Space, config: Config, objective: Objective, accepted_share: float | None = None
) -> dict[str, list[Config]]:
    """By choice, the likeliest to matter first. Nothing fixed, inert, inexpressible or too large."""
    found = {"engine": _other_engines(space, config)}
    candidate, steps = (
        space.candidate(config),
        _STEPS | {"draft_len": partial(_draft_len, share=accepted_share)},
    )
    for name, tries in _TRIED:
        is_relevant = objective != Objective.DECODE or not tries.prompt_only
        if name == "ubatch" and not is_relevant and space.is_free(name):
            found[name] = _room_from_ubatch(space, config)
        if TABLE[name].is_about_reuse:
            is_relevant = objective == Objective.TURN and (
                name != "checkpoints" or space.model.is_recurrent or space.model.is_sliding
            )
        if space.is_free(name) and is_relevant and not idle_reason(name, candidate):
            now = config.settings.or_default(name, candidate.traits)
            listed = ({name: value} for value in tries.values if value != now)
            changes = listed if tries.values else steps[name](space, config)
            found[name] = [space.vary(config, **change) for change in changes]
    found["cache types"] = [space.vary(config, **change) for change in _cache_types(space, config)]
    worthwhile = {
        name: [
            one
            for one in dict.fromkeys(group)
            if one != config and not one.obstacle and not _is_idle(space, one, name)
        ]
        for name, group in found.items()
    }
    return {name: group for name, group in worthwhile.items() if group}


def _is_idle(space: Space, config: Config, name: str) -> bool:
    """Some settings are idle for one value and not for another."""
    return name in TABLE and idle_reason(name, space.candidate(config)) is not None


def lighter(space: Space, config: Config) -> Config:
    """A configuration that needs less memory, for when the proposal fails for want of anything but VRAM."""
    settings = config.settings
    changes: dict[str, Any] = {name: False for name in ("repack", "mlock") if getattr(settings, name)}
    ubatch = max(SMALLEST_UBATCH, (settings.ubatch or TABLE["ubatch"].default) // 2)
    smaller = space.vary(config, **changes, ubatch=ubatch)
    return space.shifted(smaller, -max(1, space.model.n_layers // 4)) or smaller


def _has_gpu(space: Space, config: Config) -> bool:
    return not space.candidate(config).no_gpu


def _other_engines(space: Space, config: Config) -> list[Config]:
    drafting = {name: getattr(config.settings, name) for name in SPEC_SETTINGS}
    others = [engine for engine in space.engines if engine != config.engine]
    return [space.config(engine, space.proposed(engine, **drafting)) for engine in others]


def _thread_counts(space: Space, now: int) -> list[int]:
    """Round counts, since work that does not divide evenly among the threads can halve the speed."""
    cpu = space.profile.cpu
    step = 4 if now >= 16 else 2 if now >= 6 else 1
    fewer = [now * 3 // 4 // step * step, now // 2 // step * step]
    more = [count for count in (cpu.usable_cores, cpu.usable_threads) if count and count > now][:1]
    return [count for count in dict.fromkeys(fewer + more) if count >= 1]


def _threads(space: Space, config: Config) -> Changes:
    settings = config.settings
    now = settings.threads or space.profile.cpu.usable_cores or 1
    read_gbs = {rate.threads: rate.read_gbs for rate in space.profile.memory.read_by_threads}
    for count in _thread_counts(space, now):
        is_starved = count < now and read_gbs.get(count, math.inf) < STARVED_SHARE * read_gbs.get(now, 0)
        if is_starved and not _has_gpu(space, config):
            continue
        # Drafts are verified on the batch threads; without drafts, prompts keep the threads they had.
        yield {"threads": count, "batch_threads": count if settings.stages else settings.batch_threads or now}


def _batch_threads(space: Space, config: Config) -> Changes:
    now = config.settings.batch_threads or config.settings.threads or space.profile.cpu.usable_cores or 1
    return ({"batch_threads": count} for count in _thread_counts(space, now))


def _draft_len(space: Space, config: Config, share: float | None) -> Changes:
    """`share` is of the drafted tokens that were accepted."""
    if not config.settings.stages:
        return
    kind, now = config.settings.drafters[-1], config.settings.draft_len or MAX_DRAFT_LEN
    step, longest = max(1, now // 3), space.candidate(config).block_draft_len or kind.longest_draft
    longer, shorter = (now + step, now - step) if kind.is_steady else (now * 2, now // 2)
    length = longer if share is None or share >= LONGER_DRAFT_SHARE else shorter
    if 1 <= length <= longest:
        yield {"draft_len": length}


def _ubatch(space: Space, config: Config) -> Changes:
    settings = config.settings
    now = settings.ubatch or TABLE["ubatch"].default
    for size in (now * 2, now // 2):
        if SMALLEST_UBATCH <= size <= min(LARGEST_UBATCH, settings.ctx or size):
            yield {"ubatch": size, "batch": max(size, settings.batch or TABLE["batch"].default)}


def _room_from_ubatch(space: Space, config: Config) -> list[Config]:
    """A smaller micro-batch cannot speed up decoding, but the layers that it makes room for can."""

    def on_gpu(one: Config) -> list[Any]:
        return [getattr(one.settings, name) for name in PLACEMENT if name != "tensor_split"]

    if not space.shifted(config, 1):
        return []
    now = config.settings.ubatch or TABLE["ubatch"].default
    sizes = (size for size in (now // 2, now // 4, now // 8, now // 16) if size >= SMALLEST_UBATCH_FOR_ROOM)
    rivals = [space.vary(config, ubatch=size) for size in sizes]
    # The largest that buys all there is to gain, since prompts pay for each halving.
    return [one for one in rivals if on_gpu(one) == on_gpu(rivals[-1]) != on_gpu(config)][:1]


def _tensor_split(space: Space, config: Config) -> Changes:
    """Without the slowest card, or the smallest. The shares of the others follow."""
    cards = space.candidate(config).cards
    if len(cards) > 1:
        last = min(range(len(cards)), key=lambda n: (cards[n].gpu.peak_gbs or 0, cards[n].free_mib or 0, -n))
        change = {
            "tensor_split": ",".join(str(int(n != last)) for n in range(len(cards))),
            "split_mode": None,
        }
        is_slower = len({card.gpu.peak_gbs for card in cards}) > 1
        if is_slower or not space.shifted(space.vary(config, **change), 1):
            yield change


def _expert_cache(space: Space, config: Config) -> Changes:
    """Its size follows from the room."""
    if config.settings.cpu_moe and space.is_free("cpu_moe"):
        yield {"expert_cache_mib": None if config.settings.expert_cache_mib else 1}


def _drafter_device(space: Space, config: Config) -> Changes:
    """Each other card, and then a card of its own."""
    cards, now = space.candidate(config).cards, config.settings.drafter_device
    yield from ({"drafter_device": card.name} for card in cards if card.name != now)
    if len(cards) > 1:
        own = min(reversed(cards), key=lambda card: card.free_mib or 0)
        yield {
            "drafter_device": own.name,
            "tensor_split": ",".join(str(int(card is not own)) for card in cards),
        }


def _cache_ram(space: Space, config: Config) -> Changes:
    """Enough for two full contexts, so that a side request does not cost a session its cache."""
    memory, now = estimate_memory(space.candidate(config)), config.settings.cache_ram_mib
    usual = TABLE["cache_ram_mib"].default
    states = 1 + (config.settings.checkpoints or TABLE["checkpoints"].default)
    wanted = max(usual, math.ceil(2 * ((memory.kv_mib or 0) + states * (memory.state_mib or 0))))
    spare = (memory.ram_budget_mib or math.inf) - memory.known_ram_mib
    if 0 <= (usual if now is None else now) < (size := int(min(wanted, spare))):
        yield {"cache_ram_mib": size}


def _cache_types(space: Space, config: Config) -> Changes:
    """V alone, since it bears rounding better than K, and then both."""
    for kind in space.cache_types:
        yield {"v_type": kind}
        yield {"k_type": kind, "v_type": kind}
        yield from (
            {"k_type": other, "v_type": kind} for other in space.cache_types[: space.cache_types.index(kind)]
        )


def _numa(space: Space, config: Config) -> Changes:
    cores = space.profile.cpu.usable_cores
    pinned = config.settings.numa_node is not None
    threads = {"threads": cores, "batch_threads": cores} if pinned else {}
    # Threads can place pages by first touch only in a mapped file, which is evicted between policies.
    mapped = {"mmap": None, "mlock": None, "repack": None, "merge_up_gate": None}
    yield {"numa": "distribute", "numa_node": None} | mapped | threads
    for policy in ("interleave", "off"):
        yield {"numa": policy, "numa_node": None, "mmap": False} | threads
    node = next((node for node in space.profile.numa if node.cores and node.memory_gib), None)
    if node and not pinned:
        own = {"threads": node.cores, "batch_threads": node.cores}
        yield {"numa": "numactl", "numa_node": node.id, "mmap": False} | own


# For the settings whose rows list no values to try.
_STEPS: dict[str, Callable[[Space, Config], Changes]] = {
    "tensor_split": _tensor_split,
    "expert_cache_mib": _expert_cache,
    "drafter_device": _drafter_device,
    "cache_ram_mib": _cache_ram,
    "numa": _numa,
    "threads": _threads,
    "ubatch": _ubatch,
    "batch_threads": _batch_threads,
}
