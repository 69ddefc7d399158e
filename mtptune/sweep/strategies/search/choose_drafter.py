"""Choosing the speculation to race: measure a few draft lengths, and predict the rest."""

from collections.abc import Sequence
from functools import partial

from mtptune.flags.rules.drafting import spec_kinds
from mtptune.flags.tables.drafters import STEADY_KINDS
from mtptune.flags.tables.settings import SPEC_SETTINGS
from mtptune.sweep.measure.config import Ask, Config, Trial
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.draft_curve import best_length, curves, passes
from mtptune.sweep.samples.sample import known
from mtptune.sweep.steps import edge
from mtptune.sweep.steps.space import Space, engine_of

STAGE = "lengths"
# Draft length and threshold. Two lengths give the cost of a pass as a line.
LADDER = ((2, 0.0), (6, 0.0))
THRESHOLD = (8, 0.75)  # a rung too, where that takes no launch of its own
UNCUT_SHARE = 0.8  # of the full length; an answer's last drafts are shorter anyway; a guess
HOPELESS_GAIN = 0.9  # a drafter predicted below this on its best workload is not tried again; a guess


def kinds(space: Space, plain: Config) -> list[str]:
    return list(dict.fromkeys(kind for name in _drafters(space) for kind in _kinds(space, plain, name)))


def _drafters(space: Space) -> list[str | None]:
    return [space.fixed.draft_model] if space.fixed.draft_model else list(space.draft_names) or [None]


def _kinds(space: Space, plain: Config, draft_model: str | None) -> list[str]:
    if not space.is_free("spec"):
        return [space.fixed.spec] if space.fixed.spec and space.fixed.stages else []
    return spec_kinds(space.setup(engine_of(plain), draft_model))


def _starts(space: Space, plain: Config) -> list[Config]:
    """Each kind that is not a chain of two others, with each drafter that it can use."""
    starts = []
    for name in _drafters(space):
        allowed = _kinds(space, plain, name)
        for kind in allowed:
            if "+" not in kind or kind.rpartition("+")[2] not in allowed:
                starts.append(space.with_speculation(plain, kind, draft_model=name))
    return list(dict.fromkeys(starts))


def expected_launches(space: Space, plain: Config) -> int:
    alone = [start.settings.spec for start in _starts(space, plain) if len(start.settings.stages) == 1]
    ladder = 1 if engine_of(plain).caps.traits.per_request_draft else len(LADDER)
    return sum(ladder + 2 if kind in STEADY_KINDS else 1 for kind in alone)


def rivals(
    session: Session, space: Space, plain: Config, *, until_s: float
) -> tuple[list[Config], list[Config]]:
    """Those to race, the most promising first; and those to race instead if a chain among them fails.

    N-grams cost nothing where they find no match, so a drafter is tried behind them rather than alone.
    """
    allowed = kinds(space, plain)
    firsts, variants, unchained = [], [], []
    for start in _starts(space, plain):
        kind = start.settings.spec
        if kind not in STEADY_KINDS or start.obstacle:
            firsts.append(start)
            continue
        rungs = _climb(session, space, start, until_s)
        if any(edge.ran_out(session, rung) for rung in rungs):
            start = edge.that_fits(session, space, start, partial(session.measure, STAGE, 0))
            rungs = [start, *_climb(session, space, start, until_s)]
        if all(map(session.is_out, rungs)):
            continue
        alone = _predicted(session, space, start)
        tried = alone
        if f"ngram+{kind}" in allowed:
            tried = [_behind_ngrams(space, config) for config in alone]
            unchained += alone
        firsts += tried[:1]
        variants += tried[1:]
    return firsts + variants, unchained


def _behind_ngrams(space: Space, config: Config) -> Config:
    settings = config.settings
    return space.with_speculation(
        config, f"ngram+{settings.spec}", draft_len=settings.draft_len, draft_p_min=settings.draft_p_min
    )


def _climb(session: Session, space: Space, start: Config, until_s: float) -> list[Config]:
    """Time the ladder: in one launch where a request can set its own draft, else one for each rung."""
    shared = engine_of(start).caps.traits.per_request_draft
    points: Sequence[tuple[int, float]] = (*LADDER, THRESHOLD) if shared else LADDER
    longest = space.candidate(start).block_draft_len
    points = (*points[:-1], (longest, 0.0)) if longest else points
    # All on the placement of the longest, or the cost of a pass would not be that of its length alone.
    roomy = space.vary(start, draft_len=max(k for k, _ in points))
    fixed = {name: value for name, value in space.fixed.given().items() if name in SPEC_SETTINGS}
    asked_for = (roomy.settings.replace(**{"draft_len": k, "draft_p_min": p} | fixed) for k, p in points)
    rungs = list(dict.fromkeys(space.config(engine_of(start), settings) for settings in asked_for))
    if len(rungs) < len(LADDER) or session.spent_s + len(LADDER) * session.cost_s() > until_s:
        return [start]
    stage = "-".join(filter(None, (STAGE, start.settings.spec, start.settings.draft_model)))
    session.screen(stage)
    # No process may see a prompt twice, so a short prompt file spreads the rungs over more launches.
    width = session.workloads.distinct_sets if shared else 1
    for first in range(0, len(rungs), width):
        batch = rungs[first : first + width]
        asked = [(p, rung) for i, rung in enumerate(batch) for p in session.prompts(stage, i)]
        asks = [Ask(rung, p) for n, (p, rung) in enumerate(asked) if p not in dict(asked[:n])]
        # The longest draft, because recurrent models refuse a request for more than the launch allowed.
        launched = max(batch, key=lambda rung: rung.settings.draft_len or 0)
        session.run(Trial(stage, 0, launched, tuple(asks)))
    return rungs


def _predicted(session: Session, space: Space, start: Config) -> list[Config]:
    """The best fixed length for the mix, and long drafts that a threshold cuts short."""
    wanted = (start.engine_name, start.settings.spec, start.settings.draft_model)
    own = [c for c in curves(session.samples) if (c.engine, c.spec, c.draft_model) == wanted]
    length = best_length(own)
    if length and max(point.gain for curve in own for point in curve.predicted) < HOPELESS_GAIN:
        return []
    fixed = space.vary(start, draft_len=length, draft_p_min=0.0) if length else start
    cut = space.vary(start, draft_len=THRESHOLD[0], draft_p_min=THRESHOLD[1])
    return [fixed] if cut == fixed or _cuts_nothing(session, cut) else [fixed, cut]


def _cuts_nothing(session: Session, config: Config) -> bool:
    """ik takes a threshold for a draft model, but gives its likeliest token a probability of 1."""
    timed = [sample for sample in session.of(config) if sample.timed]
    longest = sum(map(passes, timed)) * (config.settings.draft_len or 0)
    return bool(timed) and sum(known(timed, "drafted")) >= UNCUT_SHARE * longest
