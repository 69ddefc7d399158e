"""--dry-run: a job's plan, priced by the estimate before anything has been measured."""

from typing import Any

from mtptune.sweep.jobs.job import Job


def forecast(job: Job) -> dict[str, Any]:
    steps, budget_s, read = job.plan(job.header), job.request.limits.budget_s, job.request.read
    seconds = sum(step.seconds for step in steps) if job.estimated_tps else None
    counts = read and {
        key: getattr(read, key) for key in ("count", "with_tools", "with_system", "sessions", "format")
    }
    return {
        "prompts": counts,
        "depths": list(job.request.depths),
        "steps": [
            {"stage": step.stage, "tries": step.tries, "launches": step.launches}
            for step in steps
            if step.launches
        ],
        "workloads": list(job.workloads_for(job.header).names),
        "launches": sum(step.launches for step in steps),
        "expected_seconds": None if seconds is None else round(min(budget_s, seconds)),
        "budget_seconds": budget_s,
        "fits_budget": None if seconds is None else seconds <= budget_s and not any(s.is_cut for s in steps),
        "findings": [finding.to_json() for finding in job.findings],
    }
