from typing import Annotated

import typer

from mtptune.cli import options
from mtptune.cli import run_options as run
from mtptune.sweep.samples.objective import Objective


def command(
    commands: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[COMMAND]...", help="Server commands, each in quotes. The first is the baseline."
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Time a server that is already running.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            "--api-key", metavar="KEY", envvar="MTPTUNE_API_KEY", help="For --url. It is never stored."
        ),
    ] = None,
    out: run.Out = None,
    engine: run.OtherEngine = None,
    rounds: Annotated[
        int, typer.Option("--rounds", min=1, metavar="N", help="Launches of each command.")
    ] = run.ROUNDS,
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
    """Time one command, several against the first, or a running server."""
    from mtptune.check.user_command import read_typed
    from mtptune.cli.running import carry_out, downloaded, fresh_folder, request_from
    from mtptune.core.errors import InputError
    from mtptune.sweep.jobs.prepare import prepare_bench, prepare_url_bench

    request = request_from(
        budget, objective, tokens, prompts, workload, sampling, timeout, pause, depths=depth
    )
    out = out or fresh_folder("bench")
    if url and not commands:
        job = prepare_url_bench(url, api_key, request, rounds)
    elif commands and not url:
        job = downloaded(
            lambda: prepare_bench(
                [read_typed(text, shell, engine=engine) for text in commands], request, rounds
            ),
            out,
            dry_run=dry_run,
            agreed=yes,
        )
    else:
        raise InputError("bench times either commands or a --url.", "Give one of the two.")
    carry_out(job, out, dry_run=dry_run, as_json=as_json, details=details)
