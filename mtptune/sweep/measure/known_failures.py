"""Learning from a failure, so that no launch is spent on settings that must fail the same way."""

import math
from dataclasses import dataclass, field

from mtptune.flags.tables.settings import TABLE, Settings, needing
from mtptune.sweep.measure.config import Config, describe, differences
from mtptune.sweep.samples.sample import CONTEXT, Sample

MEMORY_REASONS = ("out_of_memory", "over_cap")
# A lost request or a full context says nothing about the settings.
_FAULTS = ("load_hang", "request_hang", "crash", "garbage", "diverged", "rejected_flag", "load_error")


@dataclass
class Lessons:
    worked: dict[Config, None] = field(default_factory=dict)  # ordered, so that a resumed run decides alike
    failed: dict[Config, Sample] = field(default_factory=dict)

    def learn(self, config: Config, sample: Sample) -> None:
        if sample.status == "failed":
            self.failed.setdefault(config, sample)
            self.worked.pop(config, None)
        elif sample.status == "ok" and config not in self.failed:
            self.worked[config] = None

    def why_hopeless(self, config: Config, stage: str) -> str | None:
        """Having answered short prompts is no defence against what a long one has shown."""
        if config in self.worked and stage != CONTEXT:
            return None
        for failed, sample in self.failed.items():
            if not _same_ground(config, failed) or (config in self.worked and sample.stage != CONTEXT):
                continue
            if sample.reason in MEMORY_REASONS and _needs_as_much(config.settings, failed.settings, sample):
                memory = "VRAM" if lacked_vram(sample) else "memory"
                return f"It needs at least as much {memory} as '{failed.label}', which did not fit."
            if sample.reason in _FAULTS and (blamed := self._blame(failed, sample)) and _has(config, blamed):
                return f"It shares {describe(blamed)} with '{failed.label}', which failed ({sample.reason})."
        return None

    def _blame(self, failed: Config, sample: Sample) -> dict[str, object] | None:
        """What sets the failed configuration apart from the most similar one that works."""
        if sample.stage == CONTEXT:
            # No other has had a long prompt, and each takes minutes. The drafter is the likeliest cause.
            return {"spec": failed.settings.spec} if failed.settings.stages else None
        working = [config for config in self.worked if _same_ground(config, failed)]
        gaps = (differences(failed.settings, config.settings) for config in working)
        return min(gaps, key=len, default=None)


def lacked_vram(sample: Sample) -> bool:
    """Also true of a skipped one, whose cause names what did not fit."""
    return sample.reason in (*MEMORY_REASONS, "ruled_out") and "VRAM" in (sample.cause or "")


def _same_ground(one: Config, other: Config) -> bool:
    """Settings tell the whole difference only on one build and model, behind one kind of prefix."""
    if not (one.command and other.command and one.under_test and other.command.env == one.command.env):
        return False
    return one.engine_name == other.engine_name and one.model == other.model


def _has(config: Config, values: dict[str, object]) -> bool:
    return all(getattr(config.settings, name) == value for name, value in values.items())


def _needs_as_much(settings: Settings, failed: Settings, sample: Sample) -> bool:
    names = {name for name in differences(settings, failed) if TABLE[name].memory != "none"}
    if not failed.stages:  # a drafter only adds to what did not fit without one
        names -= {"spec", *needing("speculation")}
    return all(_takes_more(name, getattr(settings, name), getattr(failed, name), sample) for name in names)


def _takes_more(name: str, value: object, failed: object, sample: Sample) -> bool:
    mine, theirs = (math.inf if one == "all" else one for one in (value, failed))
    if not isinstance(mine, int | float) or not isinstance(theirs, int | float):
        return False
    # Moving weights to the GPU cures a lack of RAM, so placement counts only when VRAM ran out.
    on_gpu = lacked_vram(sample)
    if name == "cpu_moe":
        return on_gpu and mine < theirs
    return (TABLE[name].memory == "grows" or (name == "gpu_layers" and on_gpu)) and mine > theirs
