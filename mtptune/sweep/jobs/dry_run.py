"""--dry-run: a job's plan, and a rough idea of its length before anything has been measured."""

from dataclasses import asdict
from typing import Any

from mtptune.sweep.jobs.job import Job
from mtptune.sweep.jobs.prepare import PREFILL_OVER_DECODE
from mtptune.sweep.workloads.prompt import CHARS_PER_TOKEN

# Rules of thumb. The progress line switches to measured times after the first launch.
LOAD_BYTES_PER_S = 1e9  # a guess for an SSD
START_S = 2  # a guess


def forecast(job: Job) -> dict[str, Any]:
    steps = job.strategy(job.header).plan()
    launches = sum(step.launches for step in steps)
    launch_s = _launch_s(job)
    budget_s = job.request.limits.budget_s
    read = job.request.read
    counts = read and {
        key: getattr(read, key) for key in ("count", "with_tools", "with_system", "sessions", "format")
    }
    return {
        "prompts": counts,
        "depths": list(job.request.depths),
        "steps": [asdict(step) for step in steps],
        "workloads": list(job.workloads_for(job.header).names),
        "launches": launches,
        "expected_seconds": None if launch_s is None else round(min(budget_s, launches * launch_s)),
        "budget_seconds": budget_s,
        "fits_budget": None if launch_s is None else launches * launch_s <= budget_s,
        "findings": [finding.to_json() for finding in job.findings],
    }


def _launch_s(job: Job) -> float | None:
    if not job.estimated_tps:
        return None
    prompts = job.workloads_for(job.header).prompts(0, fresh=False)
    # Each history is read once, and of a session its last request.
    chars = sum({prompt.session or prompt.id: prompt.chars for prompt in prompts}.values())
    filled = sum({prompt.history: prompt.depth or 0 for prompt in prompts}.values())
    tokens = len(prompts) * job.request.tokens + (filled + chars / CHARS_PER_TOKEN) / PREFILL_OVER_DECODE
    load_s: float = START_S + job.header.models[0]["size_bytes"] / LOAD_BYTES_PER_S
    return job.request.limits.pause_s + load_s + tokens / job.estimated_tps
