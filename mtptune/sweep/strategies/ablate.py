"""ablate: take out one flag at a time, then prove the shortest command against the whole one."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import cached_property

from mtptune.check.user_command import Typed
from mtptune.core.findings import Finding
from mtptune.probe.profile import Profile
from mtptune.sweep.measure.config import Config, as_typed
from mtptune.sweep.measure.plan import Step
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.result import FlagWorth, Result, gain_fields
from mtptune.sweep.samples.sample import BASELINE, CONFIRM, CONTEXT
from mtptune.sweep.samples.stats import Estimate, drafted_any, gain_on_new_prompts, pool, prompt_spread
from mtptune.sweep.steps import full_context
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.steps.confirm import EVERY_WORKLOAD, Confirmation, confirm
from mtptune.sweep.steps.stages import ABLATE
from mtptune.sweep.strategies.ablate_parts import Part, goes_with, take_apart, without

USUAL_LAUNCHES = 30  # a guess at what users will wait for
CONFIRM_ROUNDS = 4  # as in a search
LAST_LAUNCHES = 2 * CONFIRM_ROUNDS + 1  # with the full-context test
SECOND_TRIES = 7  # a guess
MOST_ROUNDS = 4  # a guess
# A flag that seems to give this much stays, even where its interval leaves doubt; a guess.
WORTH_KEEPING = 1.03
VERDICTS = {"faster": "helps", "slower": "hurts", "no_difference": "no_difference"}

Group = frozenset[Part]


@dataclass
class Ablation:
    typed: Typed
    profile: Profile
    _configs: dict[Group, Config] = field(default_factory=dict)

    @cached_property
    def parts(self) -> list[Part]:
        return take_apart(self.typed, self.profile)

    @cached_property
    def groups(self) -> dict[Part, Group]:
        return {part: goes_with(part, self.parts) for part in self.parts if part.verdict is None}

    @cached_property
    def idle(self) -> Group:
        return frozenset(part for part in self.parts if part.is_idle)

    @property
    def launches(self) -> int:
        """Every flag gets one launch, and some must get a second, or there is no spread for an interval."""
        return max(USUAL_LAUNCHES, len(set(self.groups.values())) + LAST_LAUNCHES + SECOND_TRIES)

    def plan(self) -> list[Step]:
        count = len(set(self.groups.values()))
        trials = min(MOST_ROUNDS * (count + 1), self.launches - LAST_LAUNCHES)
        return [
            Step(
                ABLATE,
                "without each of " + ", ".join(part.words[0] for part in self.groups),
                trials * bool(count),
            ),
            Step(CONFIRM, "the shortest command against the whole one", 2 * CONFIRM_ROUNDS),
            Step(CONTEXT, "the shortest command on a prompt that nearly fills its context", 1),
        ]

    def run(self, session: Session) -> Result:
        session.launches_left = sum(step.launches for step in self.plan())
        if self.groups:
            trimmed, whole = self._without(self.idle), self._without(frozenset())
            if working_baseline(session, ABLATE, [trimmed, whole]) == whole:
                self.idle = frozenset()  # one of them was not idle after all
            self._take_out_each(session)
        worths = self._worths(session)
        needed = {part for part, group in self.groups.items() if self._stays(session, group, worths)}
        # A flag that stays holds on to everything whose removal would take it along.
        spare = frozenset(part for part, group in self.groups.items() if not group & needed)
        session.launches_left = 0
        outcome, gone = self._confirm_shortest(session, [self.idle | spare, self.idle])
        flags = [self._worth(session, part, worths, kept=part not in gone) for part in self.parts]
        shortest = self._without(gone)
        best = {name: outcome.entry(shortest, name) for name in session.workloads.names}
        return Result(
            **outcome.fields()
            | outcome.depth_fields(shortest)
            | {"best": outcome.entry(shortest), "by_workload": best, "unproved": None},
            flags=flags,
            context_tested_tokens=full_context.tested_tokens(session, shortest),
        )

    def _without(self, gone: Group) -> Config:
        if gone not in self._configs:
            measured = sorted(gone - self.idle, key=lambda part: part.position)
            name = "without-" + ("-".join(str(part.position) for part in measured) or "idle")
            label = "without " + (", ".join(part.words[0] for part in measured) or "the idle flags")
            shorter = replace(self.typed, command=without(self.typed.command, self.parts, gone))
            self._configs[gone] = as_typed(shorter, *((name, label) if gone else (BASELINE, "as given")))
        return self._configs[gone]

    def _take_out_each(self, session: Session) -> None:
        """Everything once; then, while launches last, first the flags whose worth is most in doubt."""
        reference = self._without(self.idle)
        groups = list(dict.fromkeys(self.groups.values()))
        left = self.launches - LAST_LAUNCHES
        for index in range(MOST_ROUNDS):
            keep_s = min(2 * CONFIRM_ROUNDS * session.cost_s(reference), session.limits.budget_s / 2)
            worths = self._worths(session)
            fit = [group for group in groups if not session.is_out(self._without(self.idle | group))]
            fit.sort(key=lambda group: _certainty(worths.get(group)))
            affordable = int((session.left_s - keep_s) / max(session.cost_s(reference), 1e-9))
            order = [self._without(self.idle | group) for group in fit[: max(0, min(left, affordable) - 1)]]
            if not order:
                return
            random.Random(index).shuffle(order)
            order.insert(len(order) // 2, reference)  # in the middle, nearest in time to the most rivals
            for config in order:
                if session.left_s > keep_s:
                    session.measure(ABLATE, index, config)
            left -= len(order)

    def _worths(self, session: Session) -> dict[Group, Estimate]:
        """The gain from keeping each group, with the spread that like flags share."""
        whole, gains = session.of(self._without(self.idle), ABLATE), {}
        for group in self.groups.values():
            pair = (whole, session.of(self._without(self.idle | group), ABLATE), session.metric)
            if gain := gain_on_new_prompts(*pair, prompt_spread(*pair)):
                gains[group] = gain

        def drafts(group: Group) -> bool:
            return any(part.drafts for part in group)

        # Speculation's gain changes from prompt to prompt, and would widen every other flag's interval.
        spreads = {
            kind: pool(g for group, g in gains.items() if drafts(group) == kind) for kind in (True, False)
        }
        return {group: replace(gain, pooled=spreads[drafts(group)]) for group, gain in gains.items()}

    def _stays(self, session: Session, group: Group, worths: dict[Group, Estimate]) -> bool:
        worth = worths.get(group)
        if worth is None or session.is_out(self._without(self.idle | group)):
            return True
        return worth.verdict() == "faster" or worth.value >= WORTH_KEEPING

    def _confirm_shortest(self, session: Session, attempts: list[Group]) -> tuple[Confirmation, Group]:
        """Two flags that cover for each other each look useless alone, so only the whole can be trusted."""
        whole = working_baseline(session, CONFIRM, [self._without(frozenset())])
        outcome = None
        for gone in filter(None, dict.fromkeys(attempts)):
            shorter = self._without(gone)
            stage = session.confirm_stage(shorter)
            outcome = confirm(session, whole, {shorter: EVERY_WORKLOAD}, CONFIRM_ROUNDS, stage=stage)
            as_fast = outcome.entry(shorter).verdict in ("faster", "no_difference")
            if as_fast and self._holds_context(session, shorter, gone):
                return outcome, gone
            verdict = outcome.entry(shorter).verdict
            message = f"The command {shorter.label} did not hold up ({verdict}), so those flags stay."
            session.findings.append(Finding("shortest-not-confirmed", "warning", message))
        return outcome or confirm(session, whole, {}, CONFIRM_ROUNDS), frozenset()

    def _holds_context(self, session: Session, shorter: Config, gone: Group) -> bool:
        """A flag that saves memory is worth nothing on a short prompt, and everything on a long one."""
        tokens = shorter.settings.ctx or self.typed.model.context_length
        if gone == self.idle or not tokens:
            return True
        tokens //= shorter.settings.slots or 1
        survived = full_context.survives(session, shorter, tokens, within_s=session.left_s)
        if finding := full_context.shortfall(session, shorter, tokens):
            session.findings.append(finding)
        return survived

    def _worth(self, session: Session, part: Part, worths: dict[Group, Estimate], *, kept: bool) -> FlagWorth:
        if part.verdict:
            return FlagWorth(flag=part.text, verdict=part.verdict, why=part.why, kept=kept)
        group = self.groups[part]
        config = self._without(self.idle | group)
        if session.is_out(config):
            cause = next(
                sample.cause for sample in session.of(config) if sample.status in ("failed", "skipped")
            )
            return FlagWorth(flag=part.text, verdict="needed", why=f"Without it: {cause}")
        worth = worths.get(group)
        if worth and part.drafts and not drafted_any(session.samples):
            return FlagWorth(flag=part.text, verdict="inert", why="Nothing was drafted.", kept=kept)
        others = sorted({other.words[0] for other in group - {part}})
        why = f"Measured together with {', '.join(others)}." if others else ""
        verdict = VERDICTS.get(worth.verdict() if worth else "", "unmeasured")
        if verdict == "unmeasured":
            why = f"{why} Too few valid launches to tell.".strip()
        elif verdict == "no_difference" and worth and worth.value >= WORTH_KEEPING:
            why = f"{why} Kept, since it may well help.".strip()
        return FlagWorth(flag=part.text, verdict=verdict, why=why, kept=kept, **gain_fields(worth))


def _certainty(worth: Estimate | None) -> tuple[int, float]:
    """Fewer launches first; among equals, a worth that lies near the line between keeping and dropping."""
    return (len(worth.logs), abs(worth.mean - math.log(WORTH_KEEPING))) if worth else (0, 0)
