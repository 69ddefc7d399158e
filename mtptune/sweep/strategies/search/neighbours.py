"""The changes worth trying from a configuration, grouped by the choice that they are about."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mtptune.flags.predict.speculation import MAX_DRAFT_LEN
from mtptune.flags.rules.judge import idle_reason
from mtptune.flags.tables.settings import SPEC_SETTINGS, TABLE
from mtptune.sweep.measure.config import Config
from mtptune.sweep.samples.objective import Objective
from mtptune.sweep.steps.space import Space

Changes = Iterator[dict[str, Any]]

LONGER_DRAFT_SHARE = 0.5  # of drafted tokens; with fewer accepted, drafts are more likely too long; a guess
# Of the present bandwidth; threads that the probe saw read less cannot decode faster; a guess.
STARVED_SHARE = 0.8
SMALLEST_UBATCH, LARGEST_UBATCH = 64, 8192  # the range seen in reports
LAYER_STEPS = 16  # a step moves this fraction of the layers; a guess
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
        if space.is_free(name) and is_relevant and not idle_reason(name, candidate):
            now = config.settings.or_default(name, candidate.traits)
            listed = ({name: value} for value in tries.values if value != now)
            changes = listed if tries.values else steps[name](space, config)
            found[name] = [space.vary(config, **change) for change in changes]
    worthwhile = {
        name: [one for one in dict.fromkeys(group) if one != config and not one.obstacle]
        for name, group in found.items()
    }
    return {name: group for name, group in worthwhile.items() if group}


def lighter(space: Space, config: Config) -> Config:
    """A configuration that needs less memory, for when the proposal does not fit after all."""
    settings = config.settings
    changes: dict[str, Any] = {name: False for name in ("repack", "mlock") if getattr(settings, name)}
    if _has_gpu(space, config) and space.model.is_moe and settings.cpu_moe != "all":
        changes["cpu_moe"] = "all"
    elif _has_gpu(space, config):
        changes["gpu_layers"] = _gpu_layers_now(space, config) * 3 // 4
    return space.vary(
        config, **changes, ubatch=max(SMALLEST_UBATCH, (settings.ubatch or TABLE["ubatch"].default) // 2)
    )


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
    step, longest = max(1, now // 3), kind.longest_draft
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


def _gpu_layers_now(space: Space, config: Config) -> int:
    most = space.model.n_layers + len(space.model.mtp_layers) + 1
    return most if config.settings.gpu_layers is None else min(most, config.settings.gpu_layers)


def _gpu_layers(space: Space, config: Config) -> Changes:
    now, step = _gpu_layers_now(space, config), max(1, space.model.n_layers // LAYER_STEPS)
    if now <= space.model.n_layers:  # with everything on the GPU, fewer layers are never faster
        yield from ({"gpu_layers": count} for count in (now + step, now - step) if count >= 0)


def _cpu_moe(space: Space, config: Config) -> Changes:
    layers, now = space.model.n_layers, config.settings.cpu_moe
    if now:
        yield {"cpu_moe": max(0, (layers if now == "all" else int(now)) - max(1, layers // LAYER_STEPS))}


def _numa(space: Space, config: Config) -> Changes:
    cores = space.profile.cpu.usable_cores
    pinned = config.settings.numa_node is not None
    threads = {"threads": cores, "batch_threads": cores} if pinned else {}
    # Without mmap, because cached pages stay on the node that first read them, whatever is asked later.
    for policy in ("distribute", "interleave", "off"):
        yield {"numa": policy, "numa_node": None, "mmap": False} | threads
    node = next((node for node in space.profile.numa if node.cores and node.memory_gib), None)
    if node and not pinned:
        own = {"threads": node.cores, "batch_threads": node.cores}
        yield {"numa": "numactl", "numa_node": node.id, "mmap": False} | own


# For the settings whose rows list no values to try.
_STEPS: dict[str, Callable[[Space, Config], Changes]] = {
    "gpu_layers": _gpu_layers,
    "cpu_moe": _cpu_moe,
    "numa": _numa,
    "threads": _threads,
    "ubatch": _ubatch,
    "batch_threads": _batch_threads,
}
