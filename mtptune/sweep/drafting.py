"""Choosing the speculation to race: measure a few draft lengths, and predict the rest."""

from collections.abc import Iterator

from mtptune.flags.inert import spec_kinds
from mtptune.sweep.config import Ask, Config, Trial
from mtptune.sweep.result import Curve
from mtptune.sweep.session import Session
from mtptune.sweep.space import Space, engine_of
from mtptune.sweep.speculation import MODEL_DRAFTERS, best_length, curves
from mtptune.sweep.stats import level

STAGE = "lengths"
# Draft length and threshold, the most telling first. Two lengths give the cost of a pass as a line.
LADDER = ((2, 0.0), (6, 0.0), (8, 0.75), (4, 0.0), (8, 0.5))
LINE_POINTS = 2
THRESHOLD = (8, 0.75)
OWN_LENGTH_GAIN = 1.08  # what a workload must be predicted to gain from a length of its own


def kinds(space: Space, plain: Config) -> list[str]:
    if not space.is_free("spec"):
        return [space.fixed.spec] if space.fixed.spec and space.fixed.stages else []
    return spec_kinds(space.model, space.draft, engine_of(plain).caps)


def rivals(session: Session, space: Space, plain: Config, *, until_s: float) -> list[Config]:
    """The most promising first: one of each kind, then their variants."""
    firsts, variants, lengths = [], [], {}
    for kind in kinds(space, plain):
        start = space.with_speculation(plain, kind)
        if kind in MODEL_DRAFTERS and not start.obstacle:
            rungs = _climb(session, space, start, until_s)
            if all(map(session.is_out, rungs)):
                continue
            start, *others = _predicted(session, space, start, rungs)
            variants += others
            lengths[kind] = {name: getattr(start.settings, name) for name in ("draft_len", "draft_p_min")}
        elif (last := kind.rpartition("+")[2]) in lengths:
            start = space.vary(start, **lengths[last])
        firsts.append(start)
    return firsts + variants


def _climb(session: Session, space: Space, start: Config, until_s: float) -> list[Config]:
    """Time the ladder: in one launch where a request can set its own draft, else one for each rung."""
    shared = engine_of(start).caps.per_request_draft
    affordable = int((until_s - session.spent_s) / max(session.cost_s(), 1e-9))
    points = LADDER[: max(0, min(affordable, len(LADDER) if shared else LINE_POINTS))]
    rungs = list(dict.fromkeys(space.vary(start, draft_len=k, draft_p_min=p) for k, p in points))
    if len(rungs) < LINE_POINTS:
        return [start]
    stage = f"{STAGE}-{start.settings.spec}"
    # No process may see a prompt twice, so a short prompt file spreads the rungs over more launches.
    width = session.workloads.distinct_sets if shared else 1
    for first in range(0, len(rungs), width):
        batch = rungs[first : first + width]
        asks = [Ask(rung, p) for i, rung in enumerate(batch) for p in session.prompts(stage, first + i)]
        # The longest draft, because recurrent models refuse a request for more than the launch allowed.
        launched = max(batch, key=lambda rung: rung.settings.draft_len or 0)
        session.run(Trial(stage, first, launched, tuple(asks)))
    return rungs


def _predicted(session: Session, space: Space, start: Config, rungs: list[Config]) -> Iterator[Config]:
    """The best length for the mix, the best threshold, and the length that one workload most wants."""
    own = [
        c for c in curves(session.samples) if (c.engine, c.spec) == (start.engine_name, start.settings.spec)
    ]
    length = best_length(own)
    yield space.vary(start, draft_len=length, draft_p_min=0.0) if length else start

    def speed(rung: Config) -> float:
        estimate = level(session.of(rung), session.metric)
        return estimate.value if estimate else 0

    untried = space.vary(start, draft_len=THRESHOLD[0], draft_p_min=THRESHOLD[1])
    yield max((rung for rung in rungs if rung.settings.draft_p_min), key=speed, default=untried)
    if length:
        keenest = max((curve for curve in own if curve.predicted), key=lambda curve: _forgone(curve, length))
        if _forgone(keenest, length) >= OWN_LENGTH_GAIN:
            yield space.vary(start, draft_len=best_length([keenest]), draft_p_min=0.0)


def _forgone(curve: Curve, length: int) -> float:
    """What its own best length would gain over `length`, or over no speculation if that is better."""
    gains = {point.draft_len: point.gain for point in curve.predicted}
    return max(gains.values()) / max(gains[length], 1)
