"""What "faster" means. Every objective is a figure per request for which more is better."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line needs this module for --help, and pydantic is slow to import
    from mtptune.sweep.samples.sample import Sample


class Objective(StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"
    LATENCY = "latency"
    ENERGY = "energy"
    TURN = "turn"


WORDS = {
    Objective.DECODE: "decode speed",
    Objective.PREFILL: "prefill speed",
    Objective.LATENCY: "whole-request speed",
    Objective.ENERGY: "tokens per joule",
    Objective.TURN: "whole-turn speed",
}


@dataclass(frozen=True)
class Metric:
    objective: Objective = Objective.DECODE
    answer_tokens: int = 128

    def __call__(self, sample: "Sample") -> float | None:
        if sample.status != "ok":
            return None
        match self.objective:
            case Objective.DECODE:
                return sample.decode_tps
            case Objective.PREFILL:
                return sample.prefill_tps
            case Objective.LATENCY if sample.ttft_ms and sample.decode_tps:
                # At one answer length, so that stopping early does not pass for speed.
                return 1 / (sample.ttft_ms / 1000 + (self.answer_tokens - 1) / sample.decode_tps)
            case Objective.TURN if sample.turn_ms and sample.decode_tps and sample.tokens:
                return 1 / (
                    sample.turn_ms / 1000 + max(0, self.answer_tokens - sample.tokens) / sample.decode_tps
                )
            case Objective.ENERGY if sample.joules and sample.tokens:
                return sample.tokens / sample.joules
        return None
