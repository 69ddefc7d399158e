"""recheck: ask a run's winner and baseline what its confirmation asked them, and see what has moved."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean

from mtptune.sweep.measure.config import Ask, Config
from mtptune.sweep.measure.plan import Step
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.drift import Drift, drift
from mtptune.sweep.samples.objective import Metric
from mtptune.sweep.samples.sample import CONFIRM, Sample, grouped
from mtptune.sweep.samples.stats import TAIL
from mtptune.sweep.steps.confirm import EVERY_WORKLOAD, Confirmation
from mtptune.sweep.workloads.prompt import Prompt

FEWEST_ROUNDS, MOST_ROUNDS = 3, 6
GAIN_MARGIN = 0.05  # a smaller loss of gain is not worth an alarm
SPEED_MARGIN = 0.09  # speeds of different days also differ by the machine's mood, which no launch shows
NOTICEABLE_LOSS = 0.15  # what a recheck must rule out before it says that a winner holds
_SETS_SEARCHED = 64  # more than any run sends

Figures = dict[str, tuple[float, float | None]]  # by prompt: logarithms of the winner's and the baseline's


def _figures(winner: Sequence[Sample], baseline: Sequence[Sample], metric: Metric) -> Figures:
    mine, theirs = (
        {s.prompt: math.log(value) for s in side if s.timed and s.prompt and (value := metric(s))}
        for side in (winner, baseline)
    )
    return {prompt: (log, theirs.get(prompt)) for prompt, log in mine.items()}


@dataclass
class Recheck:
    winner: Config
    baseline: Config | None  # None where the baseline won
    old_winner: Sequence[Sample]
    old_baseline: Sequence[Sample]
    gain: Drift | None = None
    speed: Drift | None = None
    is_cut_short: bool = False  # by the budget
    _sets: list[tuple[list[Prompt], Figures]] = field(default_factory=list)

    def plan(self) -> list[Step]:
        tries = f"{' and '.join(c.label for c in self._configs)}, in {FEWEST_ROUNDS} to {MOST_ROUNDS} rounds"
        return [Step(CONFIRM, tries, FEWEST_ROUNDS * len(self._configs))]

    @property
    def _configs(self) -> list[Config]:
        return [self.winner, *([self.baseline] if self.baseline else [])]

    @property
    def has_lost_gain(self) -> bool:
        """A gain also shrinks when the baseline catches up, and that is no loss."""
        is_slower = self.speed and self.speed.mean < 0
        return bool(self.gain and self.gain.is_loss(GAIN_MARGIN) and is_slower)

    @property
    def has_lost_speed(self) -> bool:
        return bool(self.speed and self.speed.is_loss(SPEED_MARGIN))

    @property
    def possible_loss(self) -> float:
        """The largest share that the timings leave room to have lost."""
        if self.speed is None:
            return 1
        # A smaller gain is no loss where the winner is as fast as it was.
        figures = [self.speed, self.gain] if self.gain and self.speed.mean < 0 else [self.speed]
        return 1 - min(moved.bounds(TAIL)[0] for moved in figures)

    def run(self, session: Session) -> Result:
        self._sets = sets = self._old_sets(session)
        if sets:
            session.define(
                CONFIRM, lambda index, c: [Ask(c, prompt) for prompt in sets[index % len(sets)][0]]
            )
        for index in range(MOST_ROUNDS):
            session.launches_left = max(1, FEWEST_ROUNDS - index) * len(self._configs)
            for config in self._configs[:: -1 if index % 2 else 1]:
                session.measure(CONFIRM, index, config)
            self._compare(session)
            rounds = len({sample.round for sample in session.of(self.winner) if sample.timed})
            if rounds >= FEWEST_ROUNDS and self._is_settled():
                break
            self.is_cut_short = session.left_s <= 0
            if self.is_cut_short or session.is_out(self.winner) or (index and not rounds):
                break
        rivals = {self.winner: EVERY_WORKLOAD} if self.baseline else {}
        outcome = Confirmation(session, CONFIRM, self.baseline or self.winner, rivals)
        return Result(**outcome.fields())

    def _is_settled(self) -> bool:
        judged = [(self.gain, GAIN_MARGIN), (self.speed, SPEED_MARGIN)]
        if not all(moved.is_settled(margin) for moved, margin in judged if moved):
            return False
        has_lost = self.has_lost_gain or self.has_lost_speed
        return has_lost or self.speed is None or self.possible_loss <= NOTICEABLE_LOSS

    def _old_sets(self, session: Session) -> list[tuple[list[Prompt], Figures]]:
        """The rounds of the last confirmation, or else any launches, whose prompts can be made again."""
        made = (
            session.workloads.prompts(i, fresh=f) for i, f in product(range(_SETS_SEARCHED), (True, False))
        )
        prompts = {prompt.id: prompt for prompt in (one for each in made for one in each)}
        timed = [sample for sample in self.old_winner if sample.timed and sample.prompt in prompts]
        stages = [sample.stage for sample in timed if sample.stage.startswith(CONFIRM)]
        chosen = [sample for sample in timed if not stages or sample.stage == stages[-1]]
        theirs = grouped(self.old_baseline, lambda s: (s.stage, s.round, s.host))
        sets = (
            _figures(own, theirs.get(key, ()), session.metric)
            for key, own in grouped(chosen, lambda s: (s.stage, s.round, s.host)).items()
        )
        return [([prompts[name] for name in figures], figures) for figures in sets if figures]

    def _compare(self, session: Session) -> None:
        theirs = grouped(session.of(self.baseline) if self.baseline else (), lambda sample: sample.round)
        gains, speeds = defaultdict(list), defaultdict(list)
        for index, own in grouped(session.of(self.winner), lambda s: s.round).items() if self._sets else ():
            key = index % len(self._sets)
            then, now = self._sets[key][1], _figures(own, theirs.get(index, ()), session.metric)
            pairs = [(*now[name], *then[name]) for name in now.keys() & then.keys()]
            if pairs:
                speeds[key].append(fmean(new - old for new, _, old, _ in pairs))
            if moved := [a - b - c + d for a, b, c, d in pairs if b is not None and d is not None]:
                gains[key].append(fmean(moved))
        self.gain, self.speed = drift(gains), drift(speeds)
