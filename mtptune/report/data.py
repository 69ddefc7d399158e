"""A report as JSON values: nothing is cut or rounded."""

from collections.abc import Sequence
from typing import Any

from mtptune.report.answer import findings
from mtptune.report.compare import obstacles
from mtptune.report.problems import failed_groups, log_of, void_reasons
from mtptune.report.view import View
from mtptune.sweep.runs.folder import Run
from mtptune.sweep.samples.sample import Sample


def report_data(runs: Sequence[Run]) -> dict[str, Any]:
    views = [View(run) for run in runs]
    warnings = obstacles(views) if len(views) > 1 else []
    settled = len(views) > 1 and all(warning.id == "not-comparable" for warning in warnings[:1])
    return {
        "runs": [_run(view) for view in views],
        "comparable": not warnings if settled else None,
        "findings": [warning.to_json() for warning in warnings],
    }


def _run(view: View) -> dict[str, Any]:
    run = view.run
    ranks = {one.entry.config: rank for rank, one in enumerate(view.measured)}
    entries = sorted(view.entries, key=lambda entry: ranks.get(entry.config, len(ranks)))
    return {
        "folder": str(run.folder.absolute()),
        "status": view.status,
        "kind": view.kind,
        "objective": view.objective.value,
        "launches": view.launches,
        "samples": len(run.samples),
        "seconds": view.seconds,
        "run": run.header and run.header.model_dump(),
        "result": run.result and run.result.model_dump(),
        "configurations": [entry.model_dump() for entry in entries],
        "speculation": [curve.model_dump() for curve in view.curves],
        "failures": [_failure(own) for own in failed_groups(view)],
        "void": dict(void_reasons(view)),
        "damage": view.damage,
        "findings": [finding.to_json() for finding in findings(view)],
    }


def _failure(own: list[Sample]) -> dict[str, Any]:
    described = own[0].model_dump(include={"config", "label", "status", "reason", "cause"})
    return described | {"count": len(own), "log": log_of(own[0])}
