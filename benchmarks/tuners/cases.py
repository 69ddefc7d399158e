"""The work that every tuner is given."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from mtptune.demo.models import sample_model

ENGINES = ("ik", "native")
MODELS = ("smollm2-1.7b", "granite-moe")
DRAFTERS = {"smollm2-1.7b": "smollm2-135m"}
WORKLOADS = ("edit", "code", "prose")
TOKENS = 64
CONTEXT_TOKENS = 2048

_SWITCH = ["on", "off"]
_WITH_DRAFTER = {
    "spec": ["none", "ngram", "draft", "ngram+draft"],
    "draft_len": [2, 3, 4, 6, 16],
    "draft_p_min": [0, 0.75],
}
# Two kinds that the search never tries are here, so that the grid can show what that costs.
_WITHOUT_DRAFTER = {
    "spec": ["none", "ngram", "ngram-simple", "ngram-map-k"],
    "draft_len": [4, 8, 16, 32],
    "threads": [1, 2],
}


def model_file(name, native_bin, out):
    """The dense model in four bits, as most people run one. That also halves the time of its grids."""
    if name not in DRAFTERS:
        return sample_model(name)
    path, partial = out / f"{name}.gguf", out / "partial.gguf"
    if not path.exists():
        out.mkdir(parents=True, exist_ok=True)
        quantize = [native_bin / "llama-quantize", "--allow-requantize", sample_model(name), partial, "Q4_0"]
        subprocess.run(quantize, check=True, capture_output=True)
        partial.rename(path)
    return path


@dataclass(frozen=True)
class Case:
    engine: str
    server: Path
    native_bin: Path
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
        """Mainline has no repacked form of Q8_0 on x86, so there the grid varies mmap instead."""
        drafts = self.model.stem in DRAFTERS
        loading = "repack" if drafts or self.engine == "ik" else "mmap"
        drafting = _WITH_DRAFTER if drafts else _WITHOUT_DRAFTER
        return drafting | {loading: _SWITCH, "flash_attn": _SWITCH}

    def command(self, flags):
        return [str(self.server), "-m", str(self.model), "-c", str(CONTEXT_TOKENS), *map(str, flags)]
