"""Taking the machine's drift out of the search's launches, by timing the baseline beside each."""

from collections.abc import Sequence

from mtptune.sweep.measure.block import Block
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.lab import Lab
from mtptune.sweep.measure.schedule import can_load
from mtptune.sweep.samples.sample import RECORD, Sample
from mtptune.sweep.steps.rounds import beside


def with_baseline(lab: Lab, block: Block, baseline: Config) -> Block:
    return beside(lab, block, baseline) if _is_steady(baseline) else block


def steadied(lab: Lab, samples: Sequence[Sample], baseline: Config) -> list[Sample]:
    """Return the samples at the speed that the machine had during the recording, where that is known."""
    if not _is_steady(baseline):
        return list(samples)
    recorded = {sample.prompt: sample for sample in lab.of(baseline, RECORD) if sample.timed}
    partners = {(s.block, s.prompt, s.host): s for s in lab.of(baseline) if s.timed}
    paired_blocks = {block for block, _, _ in partners}
    found = []
    for sample in samples:
        then, now = recorded.get(sample.prompt), partners.get((sample.block, sample.prompt, sample.host))
        if sample.timed and then and now:
            found.append(_scaled(sample, _ratio(then, now, "decode_tps"), _ratio(now, then, "ttft_ms")))
        elif not (sample.timed and sample.block in paired_blocks):  # alone, it would bring the drift back
            found.append(sample)
    return found


def _is_steady(baseline: Config) -> bool:
    """Return whether it can show the machine's speed. With speculation, its own depends on the text."""
    return not baseline.settings.stages and can_load([baseline, baseline])


def _ratio(one: Sample, other: Sample, measure: str) -> float:
    mine, theirs = getattr(one, measure), getattr(other, measure)
    return float(mine / theirs) if mine and theirs else 1


def _scaled(sample: Sample, decoding: float, reading: float) -> Sample:
    """Return the sample with its speeds multiplied by these."""
    return sample.model_copy(
        update={
            "decode_tps": sample.decode_tps and sample.decode_tps * decoding,
            "pass_ms": sample.pass_ms and {size: ms / decoding for size, ms in sample.pass_ms.items()},
            "prefill_tps": sample.prefill_tps and sample.prefill_tps * reading,
            "ttft_ms": sample.ttft_ms and sample.ttft_ms / reading,
        }
    )
