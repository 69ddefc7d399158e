"""Racing rivals against a reference: one launch each, and more only for those still in contention."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

from mtptune.flags.tables.settings import SPEC_SETTINGS
from mtptune.sweep.measure.config import Config, differ_in_drafting_alone, differences
from mtptune.sweep.measure.session import Session
from mtptune.sweep.samples.stats import Estimate, Measure, drafted_any, jitter, pool, ratio, without_luck

# The spread of a paired log ratio that is assumed until the race has measured its own. Speculation's
# is larger because its gain changes from prompt to prompt.
SETTINGS_NOISE = 0.04
SPECULATION_NOISE = 0.09  # a guess
PRIOR_FREEDOM = 2  # the assumed spread counts as this many launches; a guess
NOISY_JITTER = 2 * SETTINGS_NOISE  # a guess

MOST_ROUNDS = 3  # a guess
NOISY_ROUNDS = 6  # a guess
MOST_SURVIVORS = 6  # a guess
DOUBT = 1.4  # standard errors by which a rival may be unlucky and still get another launch; a guess
INDIFFERENCE = 0.015  # a lead this small is not worth a launch to settle; a guess


@dataclass(frozen=True)
class Standings:
    session: Session
    stage: str
    reference: Config
    rivals: Sequence[Config]
    assumed_noise: float

    def gain(self, config: Config, workload: str | None = None) -> Estimate | None:
        own, theirs = (self.session.of(one, self.stage) for one in (config, self.reference))
        metric: Measure = self.session.metric
        if _differ_in_lookups_alone(config, self.reference):
            metric = without_luck(own, theirs, metric)
        return ratio([s for s in own if s.is_in(workload)], theirs, metric)

    def is_idle(self, config: Config) -> bool:
        """It only changes speculation, and nothing was drafted on either side."""
        samples = [s for one in (config, self.reference) for s in self.session.of(one, self.stage)]
        return not drafted_any(samples) and differ_in_drafting_alone(config, self.reference)

    def gains(self) -> dict[Config, Estimate]:
        """Of the rivals that are still fit to win."""
        fit = (config for config in self.rivals if not self.session.is_out(config))
        return {config: gain for config in fit if (gain := self.gain(config))}

    def noise(self) -> float:
        variance, freedom = pool(self.gains().values())
        prior = PRIOR_FREEDOM * self.assumed_noise**2
        return math.sqrt((prior + variance * freedom) / (PRIOR_FREEDOM + freedom))

    def ranking(self, group: Sequence[Config]) -> list[Config]:
        """Best first, the reference among them. A rival is marked down by half its error."""
        gains, noise = self.gains(), self.noise()
        scores = {c: gains[c].mean - 0.5 * noise / math.sqrt(len(gains[c].logs)) for c in group if c in gains}
        scores = {config: 0 if self.is_idle(config) else score for config, score in scores.items()}
        if not self.session.is_out(self.reference):
            scores[self.reference] = INDIFFERENCE / 3
        return sorted(scores, key=lambda config: -scores[config])

    def leader(self, group: Sequence[Config]) -> Config:
        return next(iter(self.ranking(group)), self.reference)

    def in_contention(self, group: Sequence[Config]) -> list[Config]:
        """The rivals that another round could tell apart; none once the group is settled."""
        gains, noise = self.gains(), self.noise()
        means = {config: gains[config].mean for config in group if config in gains}
        if not means:
            return []
        launches = max(len(gains[config].logs) for config in means)
        bar = max(0, *means.values()) + INDIFFERENCE - DOUBT * noise / math.sqrt(launches)
        close = [config for config, mean in means.items() if mean > bar]
        if len(close) + (bar < 0) < 2:
            return []
        return close


def _differ_in_lookups_alone(one: Config, other: Config) -> bool:
    kinds = (*one.settings.drafters, *other.settings.drafters)
    changed = differences(one.settings, other.settings).keys()
    alike = one.engine == other.engine and changed <= set(SPEC_SETTINGS)
    return alike and not any(kind.uses_model for kind in kinds)


def expected_noise(session: Session, usual: float) -> float:
    """The usual spread of a paired log ratio, widened if this machine has shown itself to be noisier."""
    return math.sqrt(usual**2 + max(0, jitter(session.samples) ** 2 - SETTINGS_NOISE**2))


def race(
    session: Session,
    stage: str,
    reference: Config,
    groups: Sequence[Sequence[Config]],
    *,
    until_s: float,
    noise: float = SETTINGS_NOISE,
    rounds: int | None = None,
) -> Standings:
    """Each group is a choice of its own between its members and the reference.

    The first round keeps the given order, so that a short budget goes to the most promising rivals.
    """
    field = [config for config in dict.fromkeys(c for group in groups for c in group) if config != reference]
    standings = Standings(session, stage, reference, field, noise)
    after = session.launches_left
    most = rounds or MOST_ROUNDS
    for index in count():
        order = [reference, *field]
        if index:
            random.Random(f"{stage}/{index}").shuffle(order)
        # A later round is run whole or not at all; the first needs room for one rival.
        needed = [c for c in (order if index else order[:2]) if not session.is_paid_for(stage, index, c)]
        begun = not index and any(sample.trial.startswith(f"{stage}/") for sample in session.of(reference))
        is_late = needed and session.spent_s + sum(map(session.cost_s, needed)) > until_s
        if not field or index >= most or (is_late and not begun):
            break
        session.launches_left = after + len(order) + len(order) // 2 * (index + 1 < most)
        _run_round(standings, index, order, until_s)
        for config in field:
            session.check_text(config, reference)
        standings = replace(standings, assumed_noise=expected_noise(session, noise))
        most = rounds or (NOISY_ROUNDS if jitter(session.samples) > NOISY_JITTER else MOST_ROUNDS)
        field = _next_field(standings, groups, field)
    session.launches_left = after
    return standings


def _run_round(standings: Standings, index: int, order: Sequence[Config], until_s: float) -> None:
    session, stage = standings.session, standings.stage
    anchor = session.trial(stage, index, standings.reference)
    heats = ([anchor, session.trial(stage, index, config)] for config in order if config != anchor.config)
    session.expect(heats, until_s=math.inf if index else until_s)
    for position, config in enumerate(order):
        fits = session.spent_s + session.cost_s(config) <= until_s
        if index or position < 2 or fits or session.is_paid_for(stage, index, config):
            session.measure(stage, index, config)


def _next_field(
    standings: Standings, groups: Sequence[Sequence[Config]], field: list[Config]
) -> list[Config]:
    session = standings.session
    if session.is_out(standings.reference):
        return []
    gains = standings.gains()
    close = dict.fromkeys(c for group in groups for c in standings.in_contention(group) if c in field)
    # The better half goes on, so that a race costs about twice its first round however close it is.
    return sorted(close, key=lambda config: -gains[config].mean)[: min(MOST_SURVIVORS, len(field) // 2 + 1)]
