"""bench: time one command, or several against the first."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtptune.core.findings import Finding
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.plan import Step
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.sample import CONFIRM
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.steps.confirm import EVERY_WORKLOAD, confirm


@dataclass
class Compare:
    configs: Sequence[Config]
    rounds: int

    def plan(self) -> list[Step]:
        return [Step(CONFIRM, ", ".join(c.label for c in self.configs), self.rounds * len(self.configs))]

    def run(self, session: Session) -> Result:
        session.launches_left = self.plan()[0].launches
        baseline = working_baseline(session, CONFIRM, self.configs[:1])
        rounds = self.rounds
        if baseline.command is None:
            # One process answers every round, and it must not see a prompt twice.
            rounds = min(rounds, session.workloads.distinct_sets)
            message = (
                "One process answered every round, so the interval leaves out the luck of a launch. "
                "If it drafts from n-grams, it may remember these prompts from an earlier run."
            )
            session.findings.append(
                Finding("one-process", "note", message, "Restart it before timing it again.")
            )
        session.launches_left = 0
        outcome = confirm(session, baseline, dict.fromkeys(self.configs[1:], EVERY_WORKLOAD), rounds)
        return Result(**outcome.fields())
