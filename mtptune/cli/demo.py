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
    from mtptune.cli.output import err, print_findings, print_line, progress
    from mtptune.cli.running import carry_out, fresh_folder, signals_interrupt
    from mtptune.demo import tour

    for line in tour.downloads(engine):
        print_line(line, console=err)
    with signals_interrupt(), progress() as show:
        installed = tour.install_engine(engine, show)
        job = tour.prepare_demo(engine, show)
    if installed:
        print_line(f"Installed the engine '{installed.engine.name}'. {installed.why}", console=err)
        print_findings(installed.passed_over, console=err)
    print_line(f"Tuning {tour.describe_work()}", console=err)
    folder = out or fresh_folder("demo")
    carry_out(job, folder, as_json=as_json, details=details)
    if not as_json:
        print_line(f"\nThis timed {tour.describe_work()}")
    if not (as_json or details):
        _show_more(folder)
    print_line("Next, your own model: mtptune sweep model.gguf -o runs/first", console=err)


def _show_more(folder: Path) -> None:
    """Print the gain on each kind of work, and what replay predicted."""
    from mtptune.cli.output import out, print_line, print_next
    from mtptune.report.document import Section, Table
    from mtptune.report.outcomes import gains_by_workload
    from mtptune.report.surface import surface
    from mtptune.report.terminal import print_block
    from mtptune.report.view import View
    from mtptune.sweep.runs.folder import load_run

    def print_tables(heading: str, section: Section) -> None:
        print_line(f"\n{heading}:")
        for block in section.blocks:
            if isinstance(block, Table):
                print_block(block, out)

    view = View(load_run(folder), REPLAY_ROWS)
    if (result := view.run.result) is None:
        return
    if gains := gains_by_workload(view, result):
        print_tables(gains.title, gains)
    if replayed := surface(view, result):
        heading = "Speculation was ranked by replaying recorded answers, and only the best was launched"
        print_tables(heading, replayed)
        print_next(
            "estimate", str(folder), "--set", "spec=ngram", "--set", "draft_len=8", why="to replay another"
        )
