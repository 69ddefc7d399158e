from typing import Annotated

import typer

from mtptune.cli import options
from mtptune.cli import run_options as run
from mtptune.sweep.samples.objective import Objective


def command(
    text: Annotated[str, typer.Argument(metavar="COMMAND", help="A server command, in quotes.")],
    out: run.Out = None,
    engine: run.OtherEngine = None,
    budget: run.Budget = run.BUDGET,
    prompts: run.Prompts = None,
    workload: run.Workload = None,
    depth: run.Depth = None,
    tokens: run.Tokens = run.TOKENS,
    sampling: run.Sampling = None,
    objective: run.Goal = Objective.DECODE,
    shell: run.Shell = None,
    timeout: run.Timeout = None,
    pause: run.Pause = None,
    dry_run: run.DryRun = False,
    yes: options.Yes = False,
    details: options.Details = False,
    as_json: options.Json = False,
) -> None:
    """Measure what each flag is worth, and find the shortest command that is as fast."""
    from mtptune.check.user_command import read_typed
    from mtptune.cli.running import carry_out, downloaded, request_from
    from mtptune.sweep.jobs.prepare import prepare_ablation

    request = request_from(
        budget, objective, tokens, prompts, workload, sampling, timeout, pause, depths=depth
    )
    job = downloaded(
        lambda: prepare_ablation(read_typed(text, shell, engine=engine), request),
        out,
        dry_run=dry_run,
        agreed=yes,
    )
    carry_out(job, out, dry_run=dry_run, as_json=as_json, details=details)
