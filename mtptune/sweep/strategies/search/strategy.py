"""The search: start from the proposal, settle speculation, race the other settings, and confirm."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mtptune.core.findings import Finding
from mtptune.flags.tables.settings import SPEC_SETTINGS, Settings
from mtptune.sweep.measure.config import Config, describe, differences
from mtptune.sweep.measure.plan import Step
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import Change, Result, gain_fields
from mtptune.sweep.samples.objective import Objective
from mtptune.sweep.samples.sample import acceptance
from mtptune.sweep.samples.stats import Estimate, pool
from mtptune.sweep.steps import concurrency, edge, finalists, full_context
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.steps.caveats import untried_speculation
from mtptune.sweep.steps.race import SPECULATION_NOISE, Standings, play_off, race, screen
from mtptune.sweep.steps.space import Space, engine_of, without_idle_drafting
from mtptune.sweep.strategies.search import choose_drafter
from mtptune.sweep.strategies.search.neighbours import STEPWISE, lighter, moves

START = "start"
SPECULATION = "speculation"
SETTINGS = "settings"
EDGE = "edge"
MOST_PASSES = 3  # a guess
FIRST_WEIGHT = 0.5  # of the launch that singled a change out, which luck is likelier to have helped; a guess
LADDER_SHARE = 0.3  # of the time left for searching; a guess
SPECULATION_SHARE = 0.65  # of the time left for searching; a guess
CHANGE_VERDICTS = {"faster": "helps", "slower": "hurts"}


@dataclass
class Search:
    space: Space
    objective: Objective = Objective.DECODE
    seeds: Sequence[Settings] = ()
    crowds: Sequence[int] = ()
    _changes: list[Change] = field(default_factory=list)
    _trail: list[Config] = field(default_factory=list)  # every leader so far, to fall back on

    def plan(self) -> list[Step]:
        starts = self._starts()
        kinds = self._kinds(starts[0])
        likely = self.space.with_speculation(starts[0], kinds[0]) if kinds else starts[0]
        choices = moves(self.space, likely, self.objective)
        steps = [
            Step(START, ", ".join(c.label for c in [self.space.baseline, *starts]), 1 + len(starts)),
            Step(
                SPECULATION,
                ", ".join(kinds),
                choose_drafter.expected_launches(self.space, starts[0]) + 1 if kinds else 0,
            ),
            Step(SETTINGS, ", ".join(choices), len(choices) + 2 * bool(choices)),
            Step(EDGE, "more layers on the GPU, at a full context", 4 * bool(self.space.shifted(likely, 1))),
            *finalists.STEPS,
            *concurrency.plan(self.crowds),
        ]
        return [step for step in steps if step.launches]

    def run(self, session: Session) -> Result:
        ahead = {step.stage: step.launches for step in self.plan()}

        def enter(stage: str) -> None:
            ahead.pop(stage, None)
            session.launches_left = sum(ahead.values())

        enter(START)
        session.screen(START)
        starts = self._starts()
        baseline = working_baseline(session, START, [self.space.baseline, *self._stand_ins(starts)])
        tokens = self.space.context_tokens
        keep_s = concurrency.reserve_s(session, self.crowds)
        end_s = finalists.search_end_s(session, baseline, tokens) - keep_s
        plain = self._choose_start(session, baseline, starts, end_s)
        enter(SPECULATION)
        speculation = self._race_speculation(session, plain, end_s)
        drafter = self._lead(play_off(speculation, until_s=end_s))
        session.findings += untried_speculation(session, self._kinds(plain))
        enter(SETTINGS)
        final = self._race_settings(session, drafter, end_s)
        enter(EDGE)
        final = self._lead(
            edge.fullest(
                session, self.space, final, until_s=end_s + full_context.reserve_s(session, final, tokens)
            )
        )
        session.launches_left = sum(step.launches for step in concurrency.plan(self.crowds))
        specialists = {
            self._drafting_like(final, config): workloads
            for config, workloads in finalists.specialists(speculation, drafter).items()
        }
        best_first = [*reversed(self._trail), *speculation.ranking(speculation.rivals), *starts]
        outcome = finalists.conclude(
            session, baseline, best_first, specialists, tokens, keep_s=keep_s, space=self.space
        )
        drafters = [outcome.best(), *speculation.ranking(speculation.rivals)]
        return Result(
            **outcome.fields(),
            changes=self._changes,
            context_tested_tokens=full_context.tested_tokens(session, outcome.best()),
            concurrency=concurrency.compare(session, self.space, drafters, self.crowds),
        )

    def _starts(self) -> list[Config]:
        space = self.space
        first = space.engines[0]
        starts = [space.config(engine, space.plain(engine)) for engine in space.engines]
        kinds = self._kinds(starts[0])
        for seed in self.seeds:
            # Whoever shared it may have had a drafter that is not here.
            usable = seed if seed.spec in kinds else without_idle_drafting(seed.replace(spec="none"))
            starts.append(space.config(first, space.proposed(first, **usable.given())))
        return list(dict.fromkeys(starts))

    def _stand_ins(self, starts: list[Config]) -> list[Config]:
        return [*starts, *list(edge.retreats(self.space, starts[0]))[1::2]]

    def _kinds(self, config: Config) -> list[str]:
        """A drafter never speeds up the reading of a prompt."""
        return [] if self.objective == Objective.PREFILL else choose_drafter.kinds(self.space, config)

    def _lead(self, config: Config) -> Config:
        self._trail.append(config)
        return config

    def _choose_start(self, session: Session, baseline: Config, starts: list[Config], end_s: float) -> Config:
        # The user's own command may hold tuning that no proposal matches, so the search may go on from it.
        eligible = {*starts, *filter(None, [self.space.typed_baseline])}
        standings = race(session, START, baseline, [starts], until_s=end_s, rounds=min(2, len(eligible)))
        ranked = [config for config in standings.ranking(starts) if config in eligible]
        start = next(iter(ranked), starts[0])
        for _ in range(MOST_PASSES):
            if not session.is_out(start):
                return self._lead(start)
            start = start if edge.ran_out(session, start) else lighter(self.space, start)
            start = edge.that_fits(session, self.space, start, partial(session.measure, START, 0))
            session.check_text(start, baseline)
        return self._lead(baseline if session.is_out(start) else start)

    def _race_speculation(self, session: Session, start: Config, end_s: float) -> Standings:
        def until_s(share: float) -> float:
            return session.spent_s + share * (end_s - session.spent_s)

        race_end_s = until_s(SPECULATION_SHARE)
        rivals: list[Config] = []
        unchained: list[Config] = []
        if self._kinds(start):
            rivals, unchained = choose_drafter.rivals(
                session, self.space, start, until_s=until_s(LADDER_SHARE)
            )
        if start.settings.stages:  # "no speculation" may always win
            rivals.insert(0, self.space.with_speculation(start, "none"))
        # One try of each kind is worth more than any other setting, so that may take all the time there is.
        first_round_s = (len(self._kinds(start)) + max(1, len(self.space.drafts))) * session.cost_s()
        race_end_s = min(end_s, max(race_end_s, session.spent_s + first_round_s))
        standings = screen(session, SPECULATION, start, rivals, until_s=race_end_s, noise=SPECULATION_NOISE)
        launch = partial(session.measure, SPECULATION, 0)
        more = [edge.that_fits(session, self.space, c, launch) for c in rivals if edge.ran_out(session, c)]
        chains = [config for config in rivals if len(config.settings.stages) > 1]
        # A chain's longer drafts may have cost it layers on the GPU.
        if any(
            session.is_out(c) or (self.space.model.is_recurrent and self.space.shifted(c, 1)) for c in chains
        ):
            more += unchained
        if more:
            standings = screen(
                session, SPECULATION, start, rivals + more, until_s=end_s, noise=SPECULATION_NOISE
            )
        self._note(standings)
        return standings

    def _race_settings(self, session: Session, leader: Config, end_s: float) -> Config:
        """Try each change alone, then those that seemed to help together; go on only along what moved."""
        open_choices, met = None, {leader}
        for number in range(1, MOST_PASSES + 1):
            accepted = acceptance(session.of(leader))
            choices = {
                name: [config for config in group if config not in met]
                for name, group in moves(self.space, leader, self.objective, accepted).items()
                if open_choices is None or name in open_choices
            }
            stage = SETTINGS if number == 1 else f"{SETTINGS}-{number}"
            rivals = [config for group in choices.values() for config in group]
            standings = screen(session, stage, leader, rivals, until_s=end_s)
            self._note(standings)
            met |= set(rivals)
            winners = {name: standings.leader(group) for name, group in choices.items()}
            helped = {name: config for name, config in winners.items() if config != leader}
            if not helped:
                break
            before, leader = leader, self._lead(self._adopt(standings, list(helped.values()), end_s))
            met.add(leader)
            moved = {
                name
                for name, config in helped.items()
                if getattr(leader.settings, name, None) != getattr(before.settings, name, None)
            }
            open_choices = None if leader.engine != before.engine else moved & STEPWISE
            if leader == before:
                break
        return leader

    def _adopt(self, standings: Standings, helped: list[Config], end_s: float) -> Config:
        """One launch can be lucky, so the changes must beat the leader again, on other prompts."""
        session, old, best = standings.session, standings.reference, standings.leader(helped)
        changes: dict[str, Any] = {}
        for config in [*helped, best]:
            if config.engine == old.engine:
                changes |= differences(config.settings, old.settings)
        together = self.space.vary(old, **changes) if best.engine == old.engine else best
        together = best if together.obstacle else together
        if together == best and standings.is_sure(best):
            return best
        again = race(session, f"{standings.stage}-again", old, [[together]], until_s=end_s, rounds=1)
        gain = again.gain(together)
        first = standings.gain(best)
        if gain and first and gain.mean + FIRST_WEIGHT * first.mean > 0 and not session.is_out(together):
            return together
        is_unrefuted = gain is None or together != best or standings.is_sure(best)
        return best if is_unrefuted and standings.clearly_helps(best) and not session.is_out(best) else old

    def _drafting_like(self, config: Config, other: Config) -> Config:
        if engine_of(config) != engine_of(other):
            return other
        theirs = {name: getattr(other.settings, name) for name in SPEC_SETTINGS}
        return self.space.with_speculation(config, **theirs)

    def _note(self, standings: Standings) -> None:
        session, reference = standings.session, standings.reference
        shared = pool(standings.gains().values())
        untried = []
        for config in standings.rivals:
            changed = differences(config.settings, reference.settings)
            words = describe({name: value for name, value in changed.items() if value is not None})
            words = words if config.engine == reference.engine else f"engine={config.engine_name}"
            if session.is_out(config):
                self._changes.append(Change(change=words, verdict="failed"))
            elif standings.gain(config) and standings.is_idle(config):
                self._changes.append(Change(change=words, verdict="no_effect"))
            elif gain := standings.gain(config):
                gain = Estimate(gain.logs, shared)
                verdict = CHANGE_VERDICTS.get(gain.verdict(), gain.verdict())
                self._changes.append(
                    Change(change=words, verdict=verdict, rounds=len(gain.logs), **gain_fields(gain))
                )
            elif not session.of(config, standings.stage):
                untried.append(words)
        if untried:
            message = f"The budget left no time to try: {'; '.join(untried)}."
            session.findings.append(
                Finding("budget-cut-search", "note", message, "A larger --budget tries them.")
            )
