from pathlib import Path
from typing import Annotated

import typer

from mtptune.cli import options
from mtptune.cli import run_options as run

REPLAY_ROWS = 5


def command(
    out: run.Out = None,
    engine: Annotated[
        str | None,
        typer.Option(
            "--engine", metavar="ENGINE", help="A registered name or a path. By default, the best there is."
        ),
    ] = None,
    details: options.Details = False,
    as_json: options.Json = False,
) -> None:
    """Get an engine and two small models, and run a short real sweep."""
    from mtptune.cli.output import err, print_line, progress
    from mtptune.cli.running import carry_out, fresh_folder, signals_interrupt
    from mtptune.demo.tour import downloads, prepare_demo

    for line in downloads(engine):
        print_line(line, console=err)
    with signals_interrupt(), progress() as show:
        job = prepare_demo(engine, show)
    folder = out or fresh_folder("demo")
    carry_out(job, folder, as_json=as_json, details=details)
    if not (as_json or details):
        _show_replay(folder)
    print_line("Next, your own model: mtptune sweep model.gguf -o runs/first", console=err)


def _show_replay(folder: Path) -> None:
    from mtptune.cli.output import out, print_line, print_next
    from mtptune.report.document import Table
    from mtptune.report.surface import surface
    from mtptune.report.terminal import print_block
    from mtptune.report.view import View
    from mtptune.sweep.runs.folder import load_run

    done = load_run(folder)
    if done.result and (section := surface(View(done, REPLAY_ROWS), done.result)):
        print_line("\nSpeculation was ranked by replaying recorded answers, and only the best was launched:")
        for block in section.blocks:
            if isinstance(block, Table):
                print_block(block, out)
        print_next(
            "estimate", str(folder), "--set", "spec=ngram", "--set", "draft_len=8", why="to replay another"
        )
