"""The drafter on the GPU, on the CPU and split between them, against no speculation."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mtptune.core.errors import InputError
from mtptune.flags.candidate import Candidate
from mtptune.flags.rules.drafting import spec_kinds
from mtptune.flags.rules.judge import idle_reason
from mtptune.flags.tables.drafters import STEADY_KINDS
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.plan import Step
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import Placement, Result, Speeds, gain_fields
from mtptune.sweep.samples.sample import BASELINE, CONFIRM
from mtptune.sweep.steps import finalists, full_context
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.steps.confirm import EVERY_WORKLOAD, Confirmation, confirm
from mtptune.sweep.steps.guard import set_guard
from mtptune.sweep.steps.space import Space

WORKLOADS = ("code", "summary")  # a short prompt and a long one
ROUNDS = 5  # a guess
PLACES = ("gpu", "cpu", "hybrid")


@dataclass
class DrafterPlacement:
    space: Space
    allows_loss: bool = False

    @cached_property
    def configs(self) -> dict[str, Config]:
        """By place. The model's own placement is the same in all, so the VRAM saved is the drafter's."""
        space, engine = self.space, self.space.engines[0]
        kinds = [kind for kind in spec_kinds(space.setup(engine)) if kind in STEADY_KINDS]
        if not kinds or not space.is_free("drafter_on") or space.fixed.spec == "none":
            raise InputError(
                "There is no drafter to place: no usable MTP head or --draft, or --set has fixed it.",
                "Give a draft model with --draft, and leave spec and drafter_on unset.",
            )
        settings = space.proposed(engine, spec=kinds[0], drafter_on="gpu")
        off = space.config(engine, settings.replace(spec="none"))
        configs = {"off": replace(off, id=BASELINE, label="no speculation")}
        no_gpu = idle_reason("drafter_on", Candidate(space.setup(engine), settings))
        for place in PLACES:
            label = f"drafter on {place}"
            config = space.config(engine, settings.replace(drafter_on=None if no_gpu else place))
            obstacle = f"It cannot be tried: {no_gpu}." if no_gpu and place != "cpu" else config.obstacle
            configs[place] = replace(config, id=place, label=label, obstacle=obstacle)
        return configs

    def plan(self) -> list[Step]:
        runnable = [config.label for config in self.configs.values() if not config.obstacle]
        return [Step(CONFIRM, ", ".join(runnable), ROUNDS * len(runnable)), finalists.STEPS[0]]

    def run(self, session: Session) -> Result:
        set_guard(session, allows_loss=self.allows_loss)
        baseline = working_baseline(session, CONFIRM, [self.configs["off"]])
        tokens = self.space.context_tokens
        rivals = {self.configs[place]: EVERY_WORKLOAD for place in PLACES}
        keep_s = full_context.reserve_s(session, baseline, tokens)
        outcome = confirm(session, baseline, rivals, ROUNDS, keep_s=keep_s)
        finalists.try_recommended(outcome, tokens)
        faster = [config for config in rivals if outcome.entry(config).verdict == "faster"]
        finalists.say_passed_over(outcome, {c: losses for c in faster if (losses := outcome.losses(c))})
        rows = [
            self._row(outcome, place, workload)
            for workload in session.workloads.names
            for place, config in self.configs.items()
            if any(sample.timed for sample in outcome.samples(config, workload))
        ]
        tested = full_context.tested_tokens(session, outcome.best())
        return Result(**outcome.fields(), placements=rows, context_tested_tokens=tested)

    def _row(self, outcome: Confirmation, place: str, workload: str) -> Placement:
        config, on_gpu = self.configs[place], self.configs["gpu"]
        mine, theirs = outcome.entry(config, workload), outcome.entry(on_gpu, workload)
        trade: dict[str, Any] = {}
        if config != on_gpu and (kept := outcome.gain(config, workload, over=on_gpu)):
            trade["speed_lost_percent"] = 100 * (1 - kept.value)
            if mine.vram_mib is not None and theirs.vram_mib is not None:
                trade["vram_saved_mib"] = theirs.vram_mib - mine.vram_mib
                # A loss that may be nothing would give any quotient at all.
                if kept.verdict() == "slower":
                    trade["vram_saved_mib_per_percent"] = (
                        trade["vram_saved_mib"] / trade["speed_lost_percent"]
                    )
        speeds = mine.model_dump(include=set(Speeds.model_fields))
        gain = gain_fields(outcome.gain(config, workload))
        return Placement(drafter_on=place, workload=workload, **speeds, **gain, **trade)
