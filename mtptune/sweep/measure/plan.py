"""What a run expects to do, for --dry-run and for the time left."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import Result


@dataclass(frozen=True)
class Step:
    stage: str
    tries: str
    launches: int  # expected; races end early or run longer as their results demand


class Strategy(Protocol):
    def plan(self) -> Sequence[Step]: ...

    def run(self, session: Session) -> Result: ...
