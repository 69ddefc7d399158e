"""How a search or a grid ends: its best is tested at a full context, and confirmed."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from mtptune.core.findings import Finding, Severity
from mtptune.flags.rules.drafting import ageing_lookups
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.plan import Step
from mtptune.sweep.measure.session import DEEP_ROUNDS, Session
from mtptune.sweep.samples.sample import CONFIRM, CONTEXT, depth_slice
from mtptune.sweep.samples.stats import POWER, level, pool, t_value
from mtptune.sweep.steps import edge, full_context
from mtptune.sweep.steps.confirm import (
    EVERY_WORKLOAD,
    SELECTION_BIAS,
    Confirmation,
    Rivals,
    confirm,
    is_likely,
    round_cost_s,
)
from mtptune.sweep.steps.guard import Slowdown
from mtptune.sweep.steps.race import SETTINGS_NOISE, SPECULATION_NOISE, Standings, expected_noise
from mtptune.sweep.steps.space import Space, engine_of
from mtptune.sweep.workloads.depths import suited_depth

FEWEST_ROUNDS = 3  # with two, Student's t is 12.7
USUAL_ROUNDS = 4  # a guess
MOST_ROUNDS = 8  # a guess
CONFIRM_SHARE = 0.5  # of the budget, at most, is held back for confirmation; a guess
DEEP_SHARE = 0.3  # of the budget, at most, for timing at depth unasked; a guess
SHALLOWEST = 512  # less is no deeper than a short prompt
MOST_FINALISTS = 4  # each costs a long prompt; a guess
MOST_NAMED_LOSSES = 3
MOST_SPECIALISTS = 2  # each joins every round of confirmation; a guess
SPECIALIST_LEAD = 0.25  # on one workload; confirmation could not prove less

STEPS = (
    Step(CONTEXT, "the winner on a prompt that nearly fills its context", 1),
    Step(CONFIRM, "the winner against the baseline, on fresh prompts", 2 * USUAL_ROUNDS),
)


def search_end_s(session: Session, baseline: Config, context_tokens: int) -> float:
    """When searching must stop, to leave time for the full-context test and the confirmation."""
    budget_s = session.limits.budget_s
    confirm_s = min(2 * USUAL_ROUNDS * session.cost_s(baseline), CONFIRM_SHARE * budget_s)
    confirm_s += _deep_s(session, baseline, _side_depth(session, baseline, context_tokens, budget_s))
    return budget_s - confirm_s - full_context.reserve_s(session, baseline, context_tokens)


def _side_depth(session: Session, baseline: Config, context_tokens: int, left_s: float) -> int | None:
    """A gain on short prompts may not hold later, so they are timed deeper too, as far as time allows."""
    if any(
        prompt.reuses_cache or prompt.depth is not None for prompt in session.workloads.prompts(0, fresh=True)
    ):
        return None
    depth, allowed_s = suited_depth(context_tokens), min(DEEP_SHARE * session.limits.budget_s, left_s / 3)
    while depth >= SHALLOWEST and _deep_s(session, baseline, depth) > allowed_s:
        depth //= 2
    return depth if depth >= SHALLOWEST else None


def _deep_s(session: Session, baseline: Config, depth: int | None) -> float:
    answers_s = session.cost_s(baseline) - 2 * full_context.expected_s(session, baseline, 0)
    return (
        2 * DEEP_ROUNDS * max(0, full_context.expected_s(session, baseline, depth) + answers_s)
        if depth
        else 0
    )


def specialists(standings: Standings, winner: Config) -> dict[Config, list[str]]:
    session, field = standings.session, [standings.reference, *standings.gains()]
    parts = [*session.workloads.names, *map(depth_slice, session.depths)]
    gains = {part: {c: gain.mean for c in field if (gain := standings.gain(c, part))} for part in parts}
    return clear_leaders(session, gains, winner)


def clear_leaders(
    session: Session, gains: Mapping[str, Mapping[Config, float]], winner: Config
) -> dict[Config, list[str]]:
    """Those that lead the winner clearly on some workloads or depths, the largest leads first."""
    names, depths = session.workloads.names, list(map(depth_slice, session.depths))
    leads = []
    for part in [*names * (len(names) > 1), *depths * (len(depths) > 1)]:
        if winner in (own := gains[part]):
            top = max(own, key=own.__getitem__)
            leads.append((own[top] - own[winner], part, top))
    chosen: dict[Config, list[str]] = {}
    for lead, part, config in sorted(leads, key=lambda item: -item[0]):
        own = gains[part]
        # One that is in already may do as well, and costs no launches of its own.
        present = max(chosen, key=lambda one: own.get(one, -math.inf), default=config)
        behind = own[config] - own.get(present, -math.inf)
        if behind < SPECIALIST_LEAD / 2 or len(chosen) == MOST_SPECIALISTS:
            config, lead = present, lead - behind
        if lead >= SPECIALIST_LEAD:
            chosen.setdefault(config, []).append(part)
    return chosen


def conclude(
    session: Session,
    baseline: Config,
    finalists: Sequence[Config],
    for_workloads: Mapping[Config, Sequence[str]],
    context_tokens: int,
    *,
    keep_s: float = 0,
    space: Space | None = None,
) -> Confirmation:
    """Confirm the first finalist that survives a full context, and the next if it fails on the way.

    With `space`, one that runs out of VRAM is followed by lighter placements of itself.
    """
    outcome, after = Confirmation(session, CONFIRM, baseline, {}), session.launches_left
    waiting = [
        config for config in dict.fromkeys(finalists) if config != baseline and not session.is_out(config)
    ]
    session.side_depth = session.side_depth or _side_depth(session, baseline, context_tokens, session.left_s)
    failures = 0
    passed_over: dict[Config, list[Slowdown]] = {}
    for finalist in waiting:
        if max(failures, len(passed_over)) >= MOST_FINALISTS:
            break
        spare_s = session.left_s - USUAL_ROUNDS * round_cost_s(session, baseline, {finalist: EVERY_WORKLOAD})
        allowed_s = max(spare_s - keep_s, full_context.reserve_s(session, finalist, context_tokens))
        session.launches_left = after + sum(step.launches for step in STEPS)
        test = partial(full_context.survives, session, context_tokens=context_tokens, within_s=allowed_s)
        finalist = edge.that_fits(session, space, finalist, test) if space else finalist
        survived = test(finalist)
        session.launches_left = after
        if not survived:
            failures += any(sample.status == "failed" for sample in session.of(finalist, CONTEXT))
            continue
        rivals = _affordable(session, baseline, finalist, for_workloads, keep_s)
        stage = session.confirm_stage(*rivals)
        outcome = _confirm_enough(session, stage, baseline, finalist, rivals, keep_s)
        if rounds := _second_look(outcome, finalist):
            outcome = confirm(session, baseline, rivals, rounds, stage=stage, keep_s=keep_s)
        if session.is_out(finalist):
            continue
        if not (losses := outcome.losses(finalist)) or outcome.entry(finalist).verdict != "faster":
            break
        passed_over[finalist] = losses
    try_recommended(outcome, context_tokens, keep_s)
    say_passed_over(outcome, passed_over)
    return outcome


def say_passed_over(outcome: Confirmation, passed_over: Mapping[Config, Sequence[Slowdown]]) -> None:
    """Say why these did not win. It is a warning where that leaves the user with the baseline."""
    severity: Severity = "warning" if outcome.best() == outcome.baseline else "note"
    for config, losses in passed_over.items():
        worst = "; ".join(map(str, losses[:MOST_NAMED_LOSSES]))
        message = f"'{config.label}' is faster on the mix, but loses to the baseline in {worst}."
        outcome.session.findings.append(
            Finding("loses-on-a-workload", severity, message, "--allow-loss lets it win.", (config.id,))
        )


def _affordable(
    session: Session, baseline: Config, finalist: Config, others: Rivals, keep_s: float
) -> Rivals:
    rivals: dict[Config, Sequence[str]] = {finalist: EVERY_WORKLOAD}
    for config, workloads in others.items():
        more = {**rivals, config: workloads}
        fits = (USUAL_ROUNDS - 1) * round_cost_s(session, baseline, more) <= session.left_s - keep_s
        if fits and config not in (baseline, finalist) and not config.obstacle:
            rivals = more
    return rivals


def _confirm_enough(
    session: Session, stage: str, baseline: Config, finalist: Config, rivals: Rivals, keep_s: float
) -> Confirmation:
    """The rounds follow from the search's lead and from the noise, never from the gain that they show."""
    mine, theirs = (
        level((s for s in session.of(c) if s.timed), session.metric) for c in (finalist, baseline)
    )
    lead = mine.mean - theirs.mean if mine and theirs else 0
    noise = SPECULATION_NOISE if finalist.settings.stages or baseline.settings.stages else SETTINGS_NOISE
    rounds = _rounds(lead, expected_noise(session, noise))
    while True:
        outcome = confirm(session, baseline, rivals, rounds, stage=stage, keep_s=keep_s)
        gain = outcome.gain(finalist)
        if gain is None or len(gain.logs) < FEWEST_ROUNDS or session.is_out(finalist):
            return outcome
        # A short search sees little of the noise, and these rounds may have shown more.
        seen = math.sqrt(pool([gain])[0])
        if _rounds(lead, max(seen, expected_noise(session, noise))) <= rounds:
            return outcome
        rounds += 1


def _second_look(outcome: Confirmation, finalist: Config) -> int | None:
    """Twice the rounds, once, for a gain that is likely but unproved. Else the user keeps a slow baseline.

    A second look is a second chance of a false claim; benchmarks/simulated.py counts them.
    """
    gain = outcome.gain(finalist)
    if gain is None or outcome.session.is_out(finalist) or gain.verdict() != "no_difference":
        return None
    return 2 * len(gain.logs) if is_likely(gain) else None


def _rounds(lead: float, spread: float) -> int:
    """More rounds for a smaller lead, in logarithms, unless there is none at all."""
    if lead < SELECTION_BIAS / 2:
        return USUAL_ROUNDS
    expected = lead - SELECTION_BIAS
    counts = range(FEWEST_ROUNDS, MOST_ROUNDS)
    return next(
        (n for n in counts if (t_value(n - 1) + POWER) * spread / math.sqrt(n) <= expected), MOST_ROUNDS
    )


def try_recommended(outcome: Confirmation, context_tokens: int, keep_s: float = 0) -> None:
    """A workload's own winner, or the baseline, is recommended too. One that fails gives way to the next."""
    session, seen = outcome.session, set()
    names = [None, *session.workloads.names, *map(depth_slice, session.depths)]
    while untested := [config for config in dict.fromkeys(map(outcome.best, names)) if config not in seen]:
        config = untested[0]
        seen.add(config)
        spare_s = (session.left_s - keep_s) / len(untested)
        if spare_s > full_context.expected_s(session, config, full_context.SHORTEST_TOKENS):
            full_context.survives(session, config, context_tokens, within_s=spare_s)
        # An earlier confirmation may have had less time for the test.
        session.findings = [
            f for f in session.findings if (f.id, f.configs) != ("context-untested", (config.id,))
        ]
        if session.is_out(config):
            continue
        if finding := full_context.shortfall(session, config, context_tokens):
            session.findings.append(finding.about(config.id))
        ageing = ageing_lookups(config.settings, engine_of(config).caps.traits)
        session.findings += [finding.about(config.id) for finding in ageing]
