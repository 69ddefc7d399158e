"""Why speculation gains what it does: acceptance, the cost of a pass, and the gain they predict."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean, geometric_mean, linear_regression
from typing import Any

from mtptune.flags.predict.speculation import MAX_DRAFT_LEN, tokens_per_pass
from mtptune.flags.tables.drafters import STEADY_KINDS
from mtptune.flags.tables.settings import SPEC_SETTINGS
from mtptune.sweep.runs.result import Curve, Point
from mtptune.sweep.samples.sample import Sample, acceptance, grouped, known

PRIOR_DRAFTS = 5  # how many drafts the overall rate counts for at a position that few drafts reached; a guess


@dataclass(frozen=True)
class PassCost:
    """The time of one drafting and verifying pass, in plain tokens."""

    fixed: float
    per_draft_token: float

    def __call__(self, draft_len: int) -> float:
        return self.fixed + self.per_draft_token * draft_len


def curves(samples: Iterable[Sample]) -> list[Curve]:
    timed = [sample for sample in samples if sample.timed and sample.decode_tps]
    found = []
    families = grouped(timed, lambda s: (s.engine, _spec(s), s.settings.get("draft_model")))
    for (engine, spec, _), family in families.items():
        if spec == "none":
            continue
        # Other settings move the speed too, so only the most measured combination of them is used.
        alike = max(grouped(family, lambda s: (s.host, str(sorted(_rest(s).items())))).values(), key=len)
        beside = [s for s in timed if (s.engine, s.host) == (engine, alike[0].host)]
        plain = _plain_speeds(beside, _rest(alike[0]))
        cost = _pass_cost([s for s in alike if _fixed_length(s) and s.workload in plain], plain)
        for workload, own in grouped(alike, attrgetter("workload")).items():
            found.append(_curve(own, plain.get(workload), cost))
    return found


def best_length(predictions: list[Curve]) -> int | None:
    """The draft length with the best predicted gain over these workloads together."""
    tables = [curve.predicted for curve in predictions if curve.predicted]
    if not tables:
        return None
    gains = [geometric_mean(point.gain for point in points) for points in zip(*tables, strict=True)]
    return tables[0][gains.index(max(gains))].draft_len


def _spec(sample: Sample) -> str:
    return str(sample.settings.get("spec") or "none")


def _rest(sample: Sample) -> dict[str, Any]:
    return {name: value for name, value in sample.settings.items() if name not in SPEC_SETTINGS}


def _fixed_length(sample: Sample) -> int | None:
    """The length of every draft of this request, unless a threshold may have cut some short."""
    fixed = _spec(sample) in STEADY_KINDS and sample.settings.get("draft_p_min") == 0
    length = sample.settings.get("draft_len")
    return length if fixed and sample.drafted and isinstance(length, int) and length > 0 else None


def passes(sample: Sample) -> int:
    return max(1, (sample.tokens or 0) - 1 - (sample.accepted or 0))


def _plain_speeds(samples: list[Sample], rest: Mapping[str, Any]) -> dict[str | None, float]:
    """Decode speed by workload of the configuration without speculation that is most like `rest`."""
    plain = grouped((s for s in samples if _spec(s) == "none"), attrgetter("config")).values()

    def distance(own: list[Sample]) -> int:
        theirs = _rest(own[0])
        return sum(theirs.get(name) != rest.get(name) for name in {*theirs, *rest})

    nearest: list[Sample] = min(plain, key=distance, default=[])
    by_workload = grouped(nearest, attrgetter("workload"))
    return {workload: geometric_mean(known(own, "decode_tps")) for workload, own in by_workload.items()}


def _pass_cost(samples: list[Sample], plain_tps: Mapping[str | None, float]) -> PassCost | None:
    lengths = [float(_fixed_length(sample) or 0) for sample in samples]
    costs = [(s.decode_ms or 0) / passes(s) * plain_tps[s.workload] / 1000 for s in samples]
    if not samples or min(costs) <= 0:
        return None
    if len(set(lengths)) > 1:
        slope, fixed = linear_regression(lengths, costs)
        if slope >= 0 and fixed + slope >= 1:
            return PassCost(fixed, slope)
    # One length, or noise: a pass with nothing drafted costs one plain token, which fixes the line.
    return PassCost(1, max(0, (fmean(costs) - 1) / fmean(lengths)))


def _token_acceptance(samples: list[Sample]) -> float:
    """The chance per token that explains how many tokens were accepted, by bisection."""
    accepted = sum(known(samples, "accepted"))
    counts = {k: sum(map(passes, own)) for k, own in grouped(samples, _fixed_length).items()}
    steps = 2**20  # six decimal places

    def expected(step: int) -> float:
        return sum(count * (tokens_per_pass(step / steps, k or 1) - 1) for k, count in counts.items())

    return bisect_left(range(1, steps), accepted, key=expected) / steps


def _position_counts(samples: list[Sample]) -> list[tuple[float, int]]:
    """For each position: how many drafts got that far unrejected, and how many were accepted there."""
    counts: list[tuple[float, int]] = []
    for sample in samples:
        positions = sample.by_position or []
        for index, (drafted, accepted) in enumerate(positions):
            if index == len(counts):
                counts.append((0, 0))
            reached = min(drafted, positions[index - 1][1]) if index else drafted
            counts[index] = (counts[index][0] + reached, counts[index][1] + accepted)
    return counts


def _predict(samples: list[Sample], cost: PassCost) -> list[Point]:
    rate, counts = _token_acceptance(samples), _position_counts(samples)
    points, alive, tokens = [], 1.0, 1.0
    for length in range(1, MAX_DRAFT_LEN + 1):
        reached, accepted = counts[length - 1] if length <= len(counts) else (0, 0)
        alive *= (accepted + PRIOR_DRAFTS * rate) / (reached + PRIOR_DRAFTS)
        tokens += alive
        points.append(Point(draft_len=length, draft_p_min=0, gain=tokens / cost(length)))
    return points


def _survival(samples: list[Sample]) -> list[float] | None:
    shares, alive = [], 1.0
    for reached, accepted in _position_counts(samples)[:MAX_DRAFT_LEN]:
        alive *= min(1, accepted / reached) if reached else 0
        shares.append(alive)
    return shares or None


def _curve(samples: list[Sample], plain_tps: float | None, cost: PassCost | None) -> Curve:
    fixed = [sample for sample in samples if _fixed_length(sample)]
    clocked = [sample for sample in samples if sample.draft_ms is not None]
    decode_ms = sum(known(clocked, "decode_ms"))
    by_length = grouped(samples, lambda s: (s.settings.get("draft_len"), s.settings.get("draft_p_min")))
    measured = [
        Point(
            draft_len=length,
            draft_p_min=p_min,
            gain=geometric_mean(known(own, "decode_tps")) / plain_tps,
            samples=len(own),
        )
        for (length, p_min), own in by_length.items()
        if plain_tps
    ]
    return Curve(
        engine=samples[0].engine,
        spec=_spec(samples[0]),
        draft_model=samples[0].settings.get("draft_model"),
        workload=samples[0].workload or "",
        plain_decode_tps=plain_tps,
        acceptance=acceptance(samples),
        drafter_time_share=sum(known(clocked, "draft_ms")) / decode_ms if decode_ms else None,
        by_position=_survival(fixed or samples),
        measured=sorted(measured, key=lambda point: (point.draft_p_min or 0, point.draft_len or 0)),
        predicted=_predict(fixed, cost) if fixed and cost else [],
    )
