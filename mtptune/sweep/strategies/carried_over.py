"""Ending a run that an earlier search or grid had brought as far as its confirmation."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtptune.flags.tables.settings import Settings
from mtptune.sweep.measure.plan import Step, Strategy
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.sample import BASELINE, CONFIRM, CONTEXT
from mtptune.sweep.steps import finalists
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.steps.confirm import EVERY_WORKLOAD, confirm
from mtptune.sweep.steps.guard import set_guard
from mtptune.sweep.steps.space import Space


@dataclass
class CarriedOver:
    """Any other goes on under `fresh`, which launches again only what today's proposal has changed."""

    space: Space
    fresh: Strategy
    allows_loss: bool = False

    def plan(self) -> Sequence[Step]:
        return self.fresh.plan()

    def run(self, session: Session) -> Result:
        stored = session.stored()
        met = {s.config: s for s in stored if s.stage == CONFIRM and s.config != BASELINE and s.timed}
        engines = {engine.name: engine for engine in self.space.engines}
        rivals = [
            self.space.config(engines[s.engine], Settings.from_values(s.settings))
            for s in met.values()
            if s.engine in engines
        ]
        if not rivals or any(one.id not in met for one in rivals):
            return self.fresh.run(session)
        set_guard(session, allows_loss=self.allows_loss)
        baseline = working_baseline(session, CONFIRM, [self.space.baseline])
        workloads = {
            c: tuple({s.workload or "": None for s in stored if (s.stage, s.config) == (CONFIRM, c.id)})
            for c in rivals[1:]
        }
        outcome = confirm(session, baseline, {rivals[0]: EVERY_WORKLOAD, **workloads}, finalists.USUAL_ROUNDS)
        tested = [
            s.prompt_tokens or 0
            for s in stored
            if (s.stage, s.config, s.status) == (CONTEXT, outcome.best().id, "ok")
        ]
        return Result(**outcome.fields(), context_tested_tokens=max(tested, default=None))
