"""The last word: fresh launches on fresh prompts, for a number of rounds that is fixed beforehand.

The best of many noisy trials looks better than it is, and stopping as soon as a result looks good would
flatter it again. So nothing measured in a search counts here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtptune.core.findings import Finding
from mtptune.sweep.measure.config import Config, differ_in_drafting_alone
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import AtDepth, Entry, Gain, Unproved, gain_fields
from mtptune.sweep.runs.summary import entry
from mtptune.sweep.samples.sample import CONFIRM, DEPTH, Sample, depth_slice
from mtptune.sweep.samples.stats import (
    LIKELY_TAIL,
    TAIL,
    Estimate,
    drafted_any,
    gain_on_new_prompts,
    prompt_spread,
)
from mtptune.sweep.steps.guard import Slowdown, slowdowns

FEWEST_ROUNDS = 2  # one round gives no interval
# With no overall winner, each workload is one more chance of a false claim, so they share this risk.
WORKLOAD_RISK = 0.01
SELECTION_BIAS = 0.03  # by about this much, the best of a search looks better than it is; a guess

LOAD_SHARE = 0.4  # of the time of a launch, which fewer prompts do not shorten; a guess
EVERY_WORKLOAD: tuple[str, ...] = ()
Rivals = Mapping[Config, Sequence[str]]  # with the workloads that each is to answer


@dataclass(frozen=True)
class Confirmation:
    session: Session
    stage: str
    baseline: Config
    rivals: Rivals

    def samples(self, config: Config, workload: str | None = None) -> list[Sample]:
        return [s for s in self.session.of(config, self.stage) if s.is_in(workload)]

    def gain(
        self, config: Config, workload: str | None = None, over: Config | None = None
    ) -> Estimate | None:
        other, metric = over or self.baseline, self.session.metric
        # The search's prompts are no evidence of the gain, but they are of how much prompts differ.
        spread = prompt_spread(self.session.of(config), self.session.of(other), metric, workload)
        return gain_on_new_prompts(self.samples(config, workload), self.samples(other), metric, spread)

    def does_the_same(self, config: Config, other: Config, workload: str | None) -> bool:
        """They differ in speculation alone, and neither drafted: any gain between them is luck."""
        drafted = any(drafted_any(self.samples(one, workload)) for one in (config, other))
        return not drafted and differ_in_drafting_alone(config, other)

    def entry(self, config: Config, workload: str | None = None) -> Entry:
        earlier = [s for s in self.session.of(config) if s.is_in(workload)]
        samples = self.samples(config, workload) or earlier or [config.sample(status="void")]
        described = entry(samples, self.gain(config, workload), is_baseline=config == self.baseline)
        if self.session.is_out(config):
            return described.model_copy(update={"verdict": "failed"})
        if workload is not None or config == self.baseline:
            return described
        gains = {name: self.gain(config, name) for name in self.session.workloads.names}
        parts = {name: Gain(**gain_fields(gain)) for name, gain in gains.items() if gain}
        return described.model_copy(update={"gain_by_workload": parts})

    def losses(self, config: Config, workload: str | None = None) -> list[Slowdown]:
        """Return where it is slower than the user accepts, the worst first."""
        return slowdowns(self.session, config, self.baseline, self.stage, workload)

    def best(self, workload: str | None = None) -> Config:
        """For the mix, or for a workload, where the mix's winner stays unless it is shown to be beaten."""
        holder = self.baseline if workload is None else self.best()
        contest = [
            config
            for config, only in {self.baseline: EVERY_WORKLOAD, **self.rivals}.items()
            if config != holder
            and not self.session.is_out(config)
            and (not only or workload in only)
            and not self.losses(config, workload)
        ]
        tail = TAIL / max(1, len(contest))
        if workload is not None and holder == self.baseline:
            tail = (
                WORKLOAD_RISK
                / (len(self.session.workloads.names) + len(self.session.depths))
                / max(1, len(contest))
            )
        gains = {config: self.gain(config, workload, over=holder) for config in contest}
        faster = {
            config: gain.mean
            for config, gain in gains.items()
            if gain and gain.verdict(tail) == "faster" and not self.does_the_same(config, holder, workload)
        }
        return max(faster, key=lambda config: faster[config], default=holder)

    def unproved(self) -> Unproved | None:
        """Return the rival that would probably have won with more rounds, if none has."""
        if self.best() != self.baseline:
            return None
        likely = {
            config: gain
            for config, only in self.rivals.items()
            if not only
            and (gain := self.gain(config))
            and is_likely(gain)
            and not self.session.is_out(config)
            and not self.losses(config)
            and not self.does_the_same(config, self.baseline, None)
        }
        if not likely:
            return None
        leader = max(likely, key=lambda config: likely[config].mean)
        rounds = likely[leader].rounds_to_prove()
        round_s = round_cost_s(self.session, self.baseline, {leader: EVERY_WORKLOAD})
        return Unproved(config=leader.id, rounds=rounds, seconds=round(rounds * round_s) if rounds else None)

    def depth_fields(self, winner: Config | None = None) -> dict[str, list[AtDepth]]:
        """`winner` stands at every depth, instead of whichever is best there."""
        found: dict[str, list[AtDepth]] = {"by_depth": [], "baseline_by_depth": []}

        def add(depth: int, source: Confirmation, part: str | None, best: Config) -> None:
            for key, config in zip(found, (best, self.baseline), strict=True):
                if any(sample.status == "ok" for sample in source.samples(config, part)):
                    found[key].append(AtDepth(**dict(source.entry(config, part)), depth=depth))

        for depth in self.session.depths:
            add(depth, self, depth_slice(depth), winner or self.best(depth_slice(depth)))
        if side_depth := self.session.side_depth:
            best, deep = winner or self.best(), replace(self, stage=DEPTH)
            add(0, self, None, best)
            loses = (gain := deep.gain(best)) and gain.verdict() == "slower"
            add(side_depth, deep, None, self.baseline if loses else best)
        return found

    def fields(self) -> dict[str, Any]:
        """The heart of a Result."""
        names = self.session.workloads.names
        return {
            "baseline": self.entry(self.baseline),
            "best": self.entry(self.best()),
            "by_workload": {name: self.entry(self.best(name), name) for name in names},
            **self.depth_fields(),
            "comparisons": [self.entry(config) for config, only in self.rivals.items() if not only],
            "unproved": self.unproved(),
        }


def is_likely(gain: Estimate) -> bool:
    return gain.verdict(LIKELY_TAIL) == "faster" and gain.mean > SELECTION_BIAS


def round_cost_s(session: Session, baseline: Config, rivals: Rivals) -> float:
    def share(only: Sequence[str]) -> float:
        return LOAD_SHARE + (1 - LOAD_SHARE) * len(only) / len(session.workloads.names) if only else 1

    return session.cost_s(baseline) + sum(session.cost_s(c) * share(only) for c, only in rivals.items())


def confirm(
    session: Session,
    baseline: Config,
    rivals: Rivals,
    rounds: int,
    *,
    stage: str = CONFIRM,
    keep_s: float = 0,
) -> Confirmation:
    """`keep_s` is the part of the budget to leave for what follows."""

    def order(index: int) -> list[tuple[Config, Sequence[str]]]:
        """Back and forth, so that a steady drift favours nobody."""
        return [(baseline, EVERY_WORKLOAD), *rivals.items()][:: -1 if index % 2 else 1]

    heats = ([session.trial(stage, index, *entrant) for entrant in order(index)] for index in range(rounds))
    session.expect(heats, until_s=session.limits.budget_s - keep_s)
    after = session.launches_left
    for index in range(rounds):
        fit = {config: only for config, only in rivals.items() if not session.is_out(config)}
        spare_s = session.left_s - keep_s * (index >= FEWEST_ROUNDS)
        if session.is_out(baseline) or (rivals and not fit):
            break
        is_short = spare_s < round_cost_s(session, baseline, fit) and index >= FEWEST_ROUNDS
        if is_short and not session.is_paid_for(stage, index, baseline):
            break
        session.launches_left = after + (rounds - index) * (len(fit) + 1)
        for config, only in order(index):
            session.measure(stage, index, config, only)
        for config in fit:
            session.check_service(config, baseline)
            if config.under_test:
                session.check_text(config, baseline)
    session.launches_left = after
    confirmation = Confirmation(session, stage, baseline, rivals)
    _warn_if_short(confirmation)
    return confirmation


def _warn_if_short(confirmation: Confirmation) -> None:
    session = confirmation.session
    gains = [confirmation.gain(config) for config in confirmation.rivals if not session.is_out(config)]
    if session.left_s <= 0 and any(gain is None or gain.interval() is None for gain in gains):
        message = "The budget ran out before two rounds of confirmation, so no gain can be claimed."
        fix = "Repeat the command with a larger --budget, and it carries on."
        session.findings.append(Finding("budget-too-small", "warning", message, fix))
