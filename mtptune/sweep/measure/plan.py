"""What a run expects to do, for --dry-run and for the time left."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mtptune.sweep.measure.block import Block
from mtptune.sweep.measure.completing import schedule_of
from mtptune.sweep.measure.lab import Lab
from mtptune.sweep.measure.schedule import Start
from mtptune.sweep.runs.result import Result


@dataclass(frozen=True)
class Step:
    stage: str
    tries: str
    launches: int  # expected; comparisons end early or run longer as their results demand
    seconds: float
    is_cut: bool = False  # the budget allows less than it would try


def planned(lab: Lab, tries: str, block: Block, times: float = 1) -> Step:
    """Price the schedule that the run would carry out for so many blocks like this one."""
    actions = schedule_of(block)
    launches = sum(isinstance(action, Start) for action in actions)
    return Step(block.stage, tries, round(times * launches), times * lab.budget.cost_s(actions))


class Strategy(Protocol):
    def plan(self, lab: Lab) -> Sequence[Step]: ...

    def run(self, lab: Lab) -> Result: ...
