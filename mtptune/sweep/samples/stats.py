"""Ratios with intervals. The launch is the unit of replication, and the arithmetic is in logarithms."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from mtptune.sweep.samples.sample import Sample, grouped, known

Measure = Callable[[Sample], float | None]
Cells = Mapping[tuple[str, str], Sequence[float]]  # logarithms by launch and workload

TAIL = 0.025  # each side of a 95% interval
CLEAR_OF_ONE = 1.005  # an interval must lie beyond this, so that it does not even round to 1.00
FEWEST_JITTER_FREEDOM = 2  # one difference says too little of a spread
WIDEST_LOG = 200  # beyond this an interval says nothing, and exp() would overflow


@cache
def t_value(freedom: int, tail: float = TAIL) -> float:
    from scipy.special import stdtrit  # slow to import, and only needed once there are results

    return float(stdtrit(freedom, 1 - tail))


@dataclass(frozen=True)
class Estimate:
    """A speed or a ratio, from one logarithm per launch or per pair of launches."""

    logs: tuple[float, ...]
    # The squared spread of one logarithm and its degrees of freedom, where others lend theirs.
    pooled: tuple[float, int] | None = None

    @property
    def mean(self) -> float:
        return fmean(self.logs)

    @property
    def value(self) -> float:
        return math.exp(self.mean)

    @property
    def squares(self) -> float:
        mean = self.mean
        return sum((log - mean) ** 2 for log in self.logs)

    def interval(self, tail: float = TAIL) -> tuple[float, float] | None:
        """Student's interval; None from a single launch, which says nothing of the spread."""
        own_freedom = len(self.logs) - 1
        variance, freedom = self.pooled or (self.squares / max(own_freedom, 1), own_freedom)
        if freedom < 1:
            return None
        half = min(t_value(freedom, tail) * math.sqrt(variance / len(self.logs)), WIDEST_LOG)
        return math.exp(self.mean - half), math.exp(self.mean + half)

    def verdict(self, tail: float = TAIL) -> str:
        bounds = self.interval(tail)
        if bounds is None:
            return "unconfirmed"
        if bounds[0] > CLEAR_OF_ONE:
            return "faster"
        if bounds[1] < 1 / CLEAR_OF_ONE:
            return "slower"
        return "no_difference"


def pool(estimates: Iterable[Estimate]) -> tuple[float, int]:
    """The variance that several estimates have in common, and its degrees of freedom."""
    listed = list(estimates)
    freedom = sum(len(estimate.logs) - 1 for estimate in listed)
    return sum(estimate.squares for estimate in listed) / max(freedom, 1), freedom


def jitter(samples: Iterable[Sample]) -> float:
    """The machine's own noise, from answers that drafted nothing; 0 if unseen.

    It is the spread of log speed that neither the configuration nor the workload explains.
    """
    plain = [sample for sample in samples if sample.timed and sample.decode_tps and not sample.drafted]
    configs = grouped(plain, lambda sample: (sample.config, sample.host)).values()
    offsets = defaultdict(list)
    for own in configs:
        speeds = Estimate(tuple(map(math.log, known(own, "decode_tps"))))
        for sample, log in zip(own, speeds.logs, strict=True):
            offsets[sample.workload].append(log - speeds.mean)
    freedom = len(plain) - len(configs) - len(offsets) + 1
    squares = sum(Estimate(tuple(own)).squares for own in offsets.values())
    return math.sqrt(squares / freedom) if freedom >= FEWEST_JITTER_FREEDOM else 0


def level(samples: Iterable[Sample], measure: Measure) -> Estimate | None:
    """The geometric mean of a measure, with every workload weighing the same."""
    cells = defaultdict(list)
    for sample in samples:
        if sample.status == "ok" and (value := measure(sample)):
            cells[f"{sample.trial} {sample.host}", sample.workload or ""].append(math.log(value))
    return _mix(cells)


def ratio(samples: Iterable[Sample], against: Iterable[Sample], measure: Measure) -> Estimate | None:
    """One configuration over another, on the prompts that both answered in one round on one host."""
    others = {(s.stage, s.round, s.prompt, s.host): measure(s) for s in against if s.status == "ok"}
    cells = defaultdict(list)
    for sample in samples:
        other = others.get((sample.stage, sample.round, sample.prompt, sample.host))
        if other and sample.status == "ok" and (value := measure(sample)):
            cells[f"{sample.stage}/{sample.round}", sample.workload or ""].append(math.log(value / other))
    return _mix(cells)


def without_luck(samples: Sequence[Sample], against: Sequence[Sample], measure: Measure) -> Measure:
    """For two configurations that do the same work unless they draft.

    Where neither drafted, their ratio is the luck of their launches, and the rest is corrected by it.
    """
    idle = [sample for sample in against if not sample.drafted]
    rounds = grouped(samples, lambda sample: (sample.config, sample.round, sample.host))
    luck = {key: ratio((s for s in own if not s.drafted), idle, measure) for key, own in rounds.items()}

    def corrected(sample: Sample) -> float | None:
        value, own = measure(sample), luck.get((sample.config, sample.round, sample.host))
        return value / own.value if value and own else value

    return corrected


def _mix(cells: Cells) -> Estimate | None:
    """One logarithm per launch.

    A launch is scored by how far it lies from each workload's own mean. So a void sample of the workload
    that gains most does not make its launch look slow.
    """
    if not cells:
        return None
    by_workload = defaultdict(list)
    for (_, workload), logs in cells.items():
        by_workload[workload].append(fmean(logs))
    means = {workload: fmean(logs) for workload, logs in by_workload.items()}
    offsets = defaultdict(list)
    for (launch, workload), logs in cells.items():
        offsets[launch].append(fmean(logs) - means[workload])
    scores = [fmean(offset) for offset in offsets.values()]
    shift = fmean(means.values()) - fmean(scores)
    return Estimate(tuple(score + shift for score in scores))
