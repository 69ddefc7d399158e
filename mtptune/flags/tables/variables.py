"""The engines' environment variables: which are known to steer one, and which stand for a flag."""

from functools import cache
from importlib.resources import files

from mtptune.flags.tables.catalogue import meanings

PREFIX = "LLAMA_ARG_"
# Any other is named after its long flag.
_IRREGULAR = {
    "BATCH": "--batch-size", "UBATCH": "--ubatch-size", "N_PARALLEL": "--parallel", "MODEL_ALIAS": "--alias",
    "ROPE_SCALING_TYPE": "--rope-scaling", "STATIC_PATH": "--path", "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props", "ENDPOINT_SLOTS": "--slots", "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget", "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "SPEC_DRAFT_HF_REPO": "--hf-repo-draft", "SPEC_DRAFT_CACHE_TYPE_K": "--cache-type-k-draft",
    "SPEC_DRAFT_CACHE_TYPE_V": "--cache-type-v-draft", "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
}  # fmt: skip


def flag_of_variable(name: str) -> str | None:
    key = name.removeprefix(PREFIX)
    flag = _IRREGULAR.get(key) or f"--{key.lower().replace('_', '-')}"
    return flag if name.startswith(PREFIX) and (meanings(flag) or meanings(opposite_of(flag))) else None


def opposite_of(flag: str) -> str:
    return f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"


@cache
def steering_names() -> frozenset[str]:
    """Return the variables that an engine or one of its libraries reads, other than LLAMA_ARG_*."""
    lines = (files("mtptune.flags.tables") / "variables.txt").read_text(encoding="utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())
