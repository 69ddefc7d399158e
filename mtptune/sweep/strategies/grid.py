"""A grid: every combination that the user listed gets a launch, and those in contention get more."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product, takewhile
from typing import Any

from mtptune.core.findings import Finding
from mtptune.sweep.measure.config import Config, describe
from mtptune.sweep.measure.plan import Step
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.sample import CONTEXT
from mtptune.sweep.steps import concurrency, finalists, full_context
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.steps.caveats import untried_speculation
from mtptune.sweep.steps.guard import LARGE_LOSS, Slowdown, set_guard, slowdowns
from mtptune.sweep.steps.race import MOST_SURVIVORS, SETTINGS_NOISE, SPECULATION_NOISE, race
from mtptune.sweep.steps.space import Space, without_idle_drafting
from mtptune.sweep.steps.stages import GRID

MOST_COUNTED = 300  # points; telling which give the same command takes about a second for this many


@dataclass
class Grid:
    space: Space
    values: Mapping[str, Sequence[Any]]
    crowds: Sequence[int] = ()
    allows_loss: bool = False

    @property
    def _axes(self) -> Mapping[str, Sequence[Any]]:
        names = list(self.space.draft_names)
        is_open = len(names) > 1 and self.space.is_free("draft_model")
        return {"draft_model": names, **self.values} if is_open else self.values

    @cached_property
    def configs(self) -> list[Config]:
        """Settings that the grid does not name are the proposal's."""
        configs = []
        for engine, combination in product(self.space.engines, product(*self._axes.values())):
            point = dict(zip(self._axes, combination, strict=True))
            asked = self.space.fixed.replace(**point)
            settings = without_idle_drafting(self.space.around(engine, asked).replace(**point))
            label = describe(
                {k: v for k, v in point.items() if v is None or getattr(settings, k) is not None}
            )
            configs.append(self.space.config(engine, settings, label or None))
        distinct = list(dict.fromkeys(configs))
        # In the file's order, a drift would pass for the effect of the first setting.
        random.Random(0).shuffle(distinct)
        return distinct

    def plan(self) -> list[Step]:
        points = len(self.space.engines) * math.prod(map(len, self._axes.values()))
        count = len(self.configs) if points <= MOST_COUNTED else points
        tries = (
            f"the baseline and {'up to ' * (points > MOST_COUNTED)}{count} configurations of "
            f"{', '.join(self._axes)}"
        )
        again = min(MOST_SURVIVORS, count // 2)
        return [Step(GRID, tries, 1 + count + again), *finalists.STEPS, *concurrency.plan(self.crowds)]

    def run(self, session: Session) -> Result:
        set_guard(session, allows_loss=self.allows_loss)
        session.launches_left = sum(step.launches for step in self.plan()[1:])
        baseline = working_baseline(session, GRID, [self.space.baseline, *self.configs])
        keep_s = concurrency.reserve_s(session, self.crowds)
        # The largest in the grid; a prompt is cut to what its own server holds.
        tokens = max(config.settings.ctx or self.space.context_tokens for config in self.configs)
        # The grid is what was asked for, so it may use half of what a search would hold back.
        end_s = (finalists.search_end_s(session, baseline, tokens) + session.limits.budget_s) / 2 - keep_s
        drafts = any(config.settings.stages for config in self.configs)
        noise = SPECULATION_NOISE if drafts else SETTINGS_NOISE
        standings = race(session, GRID, baseline, [self.configs], until_s=end_s, noise=noise)
        if missed := [config for config in self.configs if not session.of(config)]:
            message = f"The budget ended before {len(missed)} of the {len(self.configs)} configurations."
            session.findings.append(Finding("budget-cut-search", "warning", message, "Raise --budget."))
        session.findings += untried_speculation(session, [config.settings.spec for config in self.configs])
        ranking = standings.ranking(self.configs)
        # Of those that beat the baseline, one that already shows a large loss is confirmed last.
        ahead = list(takewhile(baseline.__ne__, ranking))
        losers = {config: own for config in ahead if (own := _large_losses(session, config, baseline))}
        best_first = sorted(ahead, key=losers.__contains__) + ranking[len(ahead) + 1 :]
        specialists = finalists.specialists(standings, best_first[0]) if best_first else {}
        session.launches_left = sum(step.launches for step in concurrency.plan(self.crowds))
        outcome = finalists.conclude(session, baseline, best_first, specialists, tokens, keep_s=keep_s)
        if ahead and ahead[0] in losers and not session.of(ahead[0], CONTEXT):
            finalists.say_passed_over(outcome, {ahead[0]: losers[ahead[0]]})
        return Result(
            **outcome.fields(),
            context_tested_tokens=full_context.tested_tokens(session, outcome.best()),
            concurrency=concurrency.compare(session, self.space, [outcome.best(), *ranking], self.crowds),
        )


def _large_losses(session: Session, config: Config, baseline: Config) -> list[Slowdown]:
    return [loss for loss in slowdowns(session, config, baseline, GRID) if loss.gain < 1 - LARGE_LOSS]
