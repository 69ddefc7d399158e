"""bench: time one command, or several against the first."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtptune.core.findings import Finding
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.lab import Lab
from mtptune.sweep.measure.plan import Step, planned
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.sample import CONFIRM
from mtptune.sweep.steps.confirm import confirm, too_short
from mtptune.sweep.steps.confirmation import EVERY_WORKLOAD, Confirmation, usual_block


@dataclass
class Compare:
    configs: Sequence[Config]
    rounds: int

    def plan(self, lab: Lab) -> list[Step]:
        block = usual_block(lab, self.configs[0], dict.fromkeys(self.configs[1:], EVERY_WORKLOAD))
        return [planned(lab, ", ".join(config.label for config in self.configs), block, self.rounds)]

    def run(self, lab: Lab) -> Result:
        baseline, rounds = self.configs[0], self.rounds
        lab.failures.rely_on(baseline)
        if baseline.command is None:
            # One process answers every round, and it must not see a prompt twice.
            rounds = min(rounds, lab.workloads.distinct_sets)
            message = (
                "One process answered every round, so the interval leaves out how launches differ. "
                "If it drafts from n-grams, it may remember these prompts from an earlier run."
            )
            lab.findings.append(Finding("one-process", "note", message, "Restart it before timing it again."))
        rivals = dict.fromkeys(self.configs[1:], EVERY_WORKLOAD)
        outcome = confirm(Confirmation(lab, CONFIRM, baseline, rivals), rounds)
        return Result(**outcome.fields(), findings=too_short(outcome))
