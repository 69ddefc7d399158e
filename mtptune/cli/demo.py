from typing import Annotated

import typer

from mtptune.cli import options
from mtptune.cli import run_options as run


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
    carry_out(job, out or fresh_folder("demo"), as_json=as_json, details=details)
    print_line("Next, your own model: mtptune sweep model.gguf -o runs/first", console=err)
