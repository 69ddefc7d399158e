"""Ratios with intervals. The launch is the unit of replication, and the arithmetic is in logarithms."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

from mtptune.sweep.samples.sample import Sample, grouped, known

Measure = Callable[[Sample], float | None]
Cells = Mapping[tuple[str, str], Sequence[float]]  # logarithms by launch and workload

Pairs = Sequence[tuple[Sample, float]]  # each with its log ratio
Spread = tuple[float, int] | None  # a variance and its degrees of freedom; None from a single prompt

TAIL = 0.025  # each side of a 95% interval
LIKELY_TAIL = 0.15  # about one standard error
POWER = 1.28  # standard errors beyond the interval's edge, so that a gain is seen nine times in ten
MOST_PROVING_ROUNDS = 30  # beyond these, a quieter machine or more prompts are the better advice; a guess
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
    # The variance of the mean that launches cannot show, because they repeat prompts; and its freedom.
    from_prompts: tuple[float, int] = (0, 1)
    least_variance: float = 0  # of the mean: what the prompts alone cause, however alike the rounds look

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
        variance /= len(self.logs)
        if self.from_prompts[0]:
            parts = ((variance, freedom), self.from_prompts)
            variance += self.from_prompts[0]
            freedom = max(1, int(variance**2 / sum(v**2 / n for v, n in parts)))  # Satterthwaite's
        least = t_value(self.from_prompts[1], tail) * math.sqrt(self.least_variance)
        half = min(max(least, t_value(freedom, tail) * math.sqrt(variance)), WIDEST_LOG)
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

    def rounds_to_prove(self) -> int | None:
        """Return the size of a new comparison that would show this gain nine times in ten, if it is true.

        The variance that comes from repeated prompts does not shrink with more rounds, so none may do.
        """
        variance = pool([self])[0]
        least_variance = self.least_variance * len(self.logs)  # of one round with prompts of its own
        for rounds in range(len(self.logs) + 1, MOST_PROVING_ROUNDS + 1):
            error = math.sqrt(max(variance, least_variance) / rounds + self.from_prompts[0])
            if self.mean - (t_value(rounds - 1) + POWER) * error > math.log(CLEAR_OF_ONE):
                return rounds
        return None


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
            offsets[sample.workload, sample.at_depth].append(log - speeds.mean)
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
    return _ratio(_pairs(samples, against, measure))


def gain_on_new_prompts(
    samples: Iterable[Sample], against: Iterable[Sample], measure: Measure, spread: Spread
) -> Estimate | None:
    """A ratio whose interval also allows for the luck of which prompts were asked.

    Rounds that each have prompts of their own show that luck already. What they cannot show grows with how
    much more a prompt weighs in the mean than its single answers do.
    """
    pairs = _pairs(samples, against, measure)
    estimate = _ratio(pairs)
    if estimate is None or len(estimate.logs) < 2 or not spread:
        return estimate
    answers = Counter(sample.workload for sample, _ in pairs)
    repeats = Counter((sample.workload, sample.prompt) for sample, _ in pairs)
    weights = [(n / (answers[workload] * len(answers)), n) for (workload, _), n in repeats.items()]
    rounds, (variance, freedom) = len(estimate.logs), spread
    unseen = sum(weight**2 * (1 - 1 / n) for weight, n in weights) * rounds / (rounds - 1)
    least = variance * sum(weight**2 for weight, _ in weights)
    return replace(estimate, from_prompts=(variance * unseen, freedom), least_variance=least)


def prompt_spread(
    samples: Iterable[Sample], against: Iterable[Sample], measure: Measure, workload: str | None = None
) -> Spread:
    """How much the ratio of two configurations differs between prompts of one workload.

    Where no workload has two prompts, the difference between workloads has to stand in.
    """
    mine, theirs = (
        {key: fmean(logs) for key, own in grouped(side, _question).items() if (logs := _logs(own, measure))}
        for side in (samples, against)
    )
    gains = defaultdict(list)
    for key in filter(theirs.__contains__, mine):
        gains[key[0]].append(mine[key] - theirs[key])
    own = [logs for name, logs in gains.items() if name == workload]
    for groups in (own, gains.values(), [[log for logs in gains.values() for log in logs]]):
        variance, freedom = pool(Estimate(tuple(logs)) for logs in groups if logs)
        if freedom:
            return variance, freedom
    return None


def _question(sample: Sample) -> tuple[str | None, ...]:
    return sample.workload, sample.prompt, sample.host


def _logs(samples: Iterable[Sample], measure: Measure) -> list[float]:
    return [math.log(value) for sample in samples if sample.timed and (value := measure(sample))]


def _pairs(samples: Iterable[Sample], against: Iterable[Sample], measure: Measure) -> Pairs:
    others = {(s.stage, s.round, s.prompt, s.host): measure(s) for s in against if s.status == "ok"}
    return [
        (sample, math.log(value / other))
        for sample in samples
        if (other := others.get((sample.stage, sample.round, sample.prompt, sample.host)))
        and sample.status == "ok"
        and (value := measure(sample))
    ]


def _ratio(pairs: Pairs) -> Estimate | None:
    cells = defaultdict(list)
    for sample, log in pairs:
        cells[f"{sample.stage}/{sample.round}", sample.workload or ""].append(log)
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


def drafted_any(samples: Iterable[Sample]) -> bool:
    return any(sample.drafted for sample in samples if sample.timed)
