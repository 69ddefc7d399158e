"""The guard: a winner may not be slower than the baseline where its user would feel it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.session import Session
from mtptune.sweep.samples.objective import WORDS, Metric, Objective
from mtptune.sweep.samples.sample import DEPTH, Sample, depth_slice
from mtptune.sweep.samples.stats import LIKELY_TAIL, TAIL, Measure, gain_on_new_prompts, prompt_spread, ratio

MOST_LOSS = 0.05
LARGE_LOSS = 0.15  # from here on, less proof will do
TURN_NEW_TOKENS, TURN_ANSWER_TOKENS = 1000, 250  # of a coding agent's usual step, by TraceLab's traces
ESTIMATE_TAIL = 0.5  # the interval is the estimate alone


@dataclass(frozen=True)
class Proof:
    """The tails of the intervals that must lie below 1 for a loss to count."""

    small_loss_tail: float
    large_loss_tail: float


# A true winner shortens the wait on its whole mix, so noise seldom makes that look like a loss. It may gain
# nothing at a depth. And each workload, with one answer in a round, is another chance of a false alarm.
ESTIMATED = Proof(ESTIMATE_TAIL, ESTIMATE_TAIL)
LIKELY = Proof(LIKELY_TAIL, ESTIMATE_TAIL)
SHOWN = Proof(TAIL, LIKELY_TAIL)


@dataclass(frozen=True)
class Slowdown:
    what: str
    gain: float

    def __str__(self) -> str:
        return f"{self.what} ({self.gain:.2f}x)"


def set_guard(session: Session, *, allows_loss: bool) -> None:
    session.most_loss = 1 if allows_loss else MOST_LOSS


def turn_parts(sample: Sample, answer_tokens: int) -> tuple[float, int] | None:
    """Return the seconds that a turn reads for, and the tokens that it draws.

    A session's turn is as it was measured. Any other request stands for a coding agent's usual turn.
    """
    if sample.turn:
        return (sample.ttft_ms / 1000, answer_tokens) if sample.ttft_ms else None
    return (TURN_NEW_TOKENS / sample.prefill_tps, TURN_ANSWER_TOKENS) if sample.prefill_tps else None


def usual_turn_speed(sample: Sample) -> float | None:
    """Return how many of a coding agent's usual turns a second would hold, at this answer's two speeds."""
    if not (sample.prefill_tps and sample.decode_tps):
        return None
    return 1 / (TURN_NEW_TOKENS / sample.prefill_tps + TURN_ANSWER_TOKENS / sample.decode_tps)


def slowdowns(
    session: Session, config: Config, baseline: Config, stage: str, part: str | None = None
) -> list[Slowdown]:
    """Return where `config` loses more than the user accepts: on the mix, or within one workload or depth."""
    least, theirs = 1 - session.most_loss, session.of(baseline)
    found = []
    for what, samples, measure, workload, proof in _checks(session, config, stage, part) if least else ():
        if not (estimate := ratio(samples, theirs, measure)) or estimate.value >= least:
            continue
        spread = prompt_spread(session.of(config), theirs, measure, workload)
        gain = gain_on_new_prompts(samples, theirs, measure, spread) or estimate
        tail = proof.large_loss_tail if gain.value < 1 - LARGE_LOSS else proof.small_loss_tail
        if tail == ESTIMATE_TAIL or gain.verdict(tail) == "slower":
            found.append(Slowdown(what, gain.value))
    return sorted(found, key=lambda slowdown: slowdown.gain)


def _checks(
    session: Session, config: Config, stage: str, part: str | None
) -> Iterator[tuple[str, Sequence[Sample], Measure, str | None, Proof]]:
    """Yield each comparison: its name, samples, measure and workload, and the proof that a loss needs."""
    own = [sample for sample in session.of(config, stage) if sample.is_in(part)]
    objective, tokens = session.metric.objective, session.metric.answer_tokens

    def request_speed(sample: Sample) -> float | None:
        return Metric(Objective.TURN if sample.turn else Objective.LATENCY, tokens)(sample)

    speeds: dict[str, Measure] = {WORDS[one]: Metric(one, tokens) for one in (Objective.DECODE, objective)}
    has_sessions = any(sample.turn for sample in own)
    requests: dict[str, Measure] = {
        WORDS[Objective.TURN if has_sessions else Objective.LATENCY]: request_speed
    }
    waits = requests if has_sessions else requests | {"the speed of an agent's usual turn": usual_turn_speed}
    for name, measure in (speeds | waits).items():
        yield name, own, measure, part, ESTIMATED if name in waits else LIKELY

    by_depth = {depth: [s for s in own if s.is_in(depth_slice(depth))] for depth in session.depths}
    if session.side_depth:
        by_depth[session.side_depth] = [s for s in session.of(config, DEPTH) if s.is_in(part)]
    for depth, samples in by_depth.items():
        for name, measure in (speeds | waits).items():
            yield f"{name} at a depth of {depth:,}", samples, measure, part, LIKELY

    for workload in session.workloads.names:
        samples = [sample for sample in own if sample.is_in(workload)]
        for name, measure in (speeds | requests).items():
            yield f"{name} on {workload}", samples, measure, workload, SHOWN
