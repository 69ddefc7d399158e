"""Carrying out `sweep --scheduler`, and showing what each kind of machine found."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mtptune.cli import running
from mtptune.cli.output import err, out, print_error, print_findings, print_json, print_line
from mtptune.core.errors import InputError, MtptuneError
from mtptune.sweep.forecast import forecast
from mtptune.sweep.request import Request
from mtptune.sweep.sweep_options import SweepOptions


def sweep_on_cluster(
    address: str,
    options: SweepOptions,
    request: Request,
    folder: Path | None,
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    if find_spec("distributed") is None:
        raise InputError(
            "--scheduler needs dask.distributed.", 'Install the extra: pip install ".[cluster]" in the clone.'
        )
    from mtptune.cluster.connection import connect
    from mtptune.cluster.sweeps import execute_sweeps, prepare_sweeps

    top = folder or Path() if dry_run else running.require_folder(folder)
    model, draft = (path and path.absolute() for path in (options.model, options.draft))
    request.workloads(split=True)  # a bad prompt file is refused before any worker is asked
    with connect(address) as client:
        print_line("Asking each worker about its machine, builds and models", console=err)
        sweeps = prepare_sweeps(client, replace(options, model=model, draft=draft), request, top)
        machines: list[dict[str, Any]] = [{"hosts": one.hosts, "folder": str(one.folder)} for one in sweeps]
        if dry_run and as_json:
            print_json(
                {"machines": [m | {"plan": forecast(s.job)} for m, s in zip(machines, sweeps, strict=True)]}
            )
        elif dry_run:
            for sweep in sweeps:
                _heading(sweep.hosts)
                running.show_plan(sweep.job)
        if dry_run:
            return
        for sweep in sweeps:
            print_line(f"{sweep.folder}: {', '.join(sweep.hosts)}", console=err)
        if not as_json and (findings := dict.fromkeys(f for sweep in sweeps for f in sweep.job.findings)):
            print_findings(findings, console=err)
        with running.measuring(top) as show:
            runs = execute_sweeps(client, sweeps, show)
    errors = []
    for machine, run in zip(machines, runs, strict=True):
        error = run if isinstance(run, MtptuneError) else running.failure_of(run)
        errors += [error] if error else []
        machine |= {"result": None, "error": str(error) if error else None}
        if not isinstance(run, MtptuneError):
            machine["result"] = run.result and run.result.model_dump()
            if not as_json:
                _heading(machine["hosts"])
            running.show_run(run, quiet=as_json)
    if as_json:
        print_json({"machines": machines})
    for error in errors[1:]:
        print_error(error)
    if errors:
        raise errors[0]


def _heading(hosts: list[str]) -> None:
    out.print()
    print_line(f"On {', '.join(hosts)}", style="bold")
