"""The work that every tuner is given."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from mtptune.demo.models import sample_model

ENGINES = ("ik", "mainline")
MODELS = ("smollm2-1.7b", "smollm2-360m", "granite-moe")
DRAFTERS = {"smollm2-1.7b": "smollm2-135m", "smollm2-360m": "smollm2-135m"}
WORKLOADS = ("edit", "code", "prose")
TOKENS = 48
CONTEXT_TOKENS = 2048

_WITH_DRAFTER = {"spec": ["none", "ngram", "draft", "ngram+draft"], "draft_len": [2, 3, 5, 8, 16]}
_WITHOUT_DRAFTER = {
    "spec": ["none", "ngram", "ngram-simple", "ngram-map-k"],
    "draft_len": [4, 8, 16],
    "ngram_match": [4, 12],
}
# Timed with the picks, against their predictions. Their lengths are none that a search would launch.
_PROBES = [
    {"spec": "ngram", "ngram_match": 5, "draft_len": 7},
    {"spec": "ngram-simple", "draft_len": 9},
    {"spec": "draft", "draft_len": 9, "draft_p_min": 0},
]


def model_file(name, quantizer, out):
    """The largest in four bits, as most people run one. That also halves the time that it takes."""
    if name != MODELS[0]:
        return sample_model(name)
    path, partial = out / f"{name}.gguf", out / "partial.gguf"
    if not path.exists():
        out.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [quantizer, "--allow-requantize", sample_model(name), partial, "Q4_0"],
            check=True,
            capture_output=True,
        )
        partial.rename(path)
    return path


@dataclass(frozen=True)
class Case:
    engine: str
    server: Path
    release: Path  # a checkout of the release to compare with
    model: Path
    out: Path
    rounds: int

    @property
    def name(self):
        return f"{self.model.stem}-{self.engine}"

    @property
    def folder(self):
        return self.out / self.name

    @property
    def subject(self):
        """For `flags` and `sweep`."""
        drafter = DRAFTERS.get(self.model.stem)
        draft = ["--draft", sample_model(drafter)] if drafter else []
        return [self.model, *draft, "--engine", self.server, "--set", f"ctx={CONTEXT_TOKENS}"]

    @property
    def grid(self):
        return _WITH_DRAFTER if self.model.stem in DRAFTERS else _WITHOUT_DRAFTER

    @property
    def probes(self):
        return [probe for probe in _PROBES if probe["spec"] != "draft" or self.model.stem in DRAFTERS]

    def command(self, flags):
        return [str(self.server), "-m", str(self.model), "-c", str(CONTEXT_TOKENS), *map(str, flags)]
