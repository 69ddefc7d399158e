"""The work that every tuner is given."""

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
    "draft_len": [2, 4, 6, 8, 16],
    "draft_p_min": [0, 0.75],
}
# Two kinds that the search never tries are here, so that the grid can show what that costs.
_WITHOUT_DRAFTER = {
    "spec": ["none", "ngram", "ngram-simple", "ngram-map-k"],
    "draft_len": [4, 8, 16, 32],
    "threads": [1, 2],
}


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
        """Mainline has no repacked form of these models on x86, so its grid varies mmap instead."""
        loading = "repack" if self.engine == "ik" else "mmap"
        drafting = _WITH_DRAFTER if self.model.stem in DRAFTERS else _WITHOUT_DRAFTER
        return drafting | {loading: _SWITCH, "flash_attn": _SWITCH}

    def command(self, flags):
        return [str(self.server), "-m", str(self.model), "-c", str(CONTEXT_TOKENS), *map(str, flags)]
