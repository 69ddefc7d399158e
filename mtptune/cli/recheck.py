"""`mtptune recheck`: does a run's winner still hold?"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mtptune.cli import options
from mtptune.cli import run_options as run
from mtptune.cli.export import Folder

if TYPE_CHECKING:
    from mtptune.deploy.recheck import Rechecked


def command(
    folder: Folder,
    engine: run.OtherEngine = None,
    model: Annotated[
        Path | None, typer.Option("--model", metavar="MODEL", help="A new file to use in place of the run's.")
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option("--prompts", metavar="FILE", help="The run's own prompts, if they have moved."),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            "--budget", metavar="TIME", help="The most time to take. By default the run's, and at least 1h."
        ),
    ] = None,
    dry_run: run.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """After an upgrade, see whether a run's winner still starts, drafts and gains.

    Exit 1 if not, and 3 if it cannot tell.
    """
    from mtptune.cli.output import print_json
    from mtptune.cli.running import measuring, show_plan
    from mtptune.core.units import parse_seconds
    from mtptune.deploy.recheck import plan_recheck, recheck
    from mtptune.sweep.jobs.dry_run import forecast

    budget_s = None if budget is None else parse_seconds(budget)
    plan = plan_recheck(folder, engine=engine, model=model, prompts=prompts, budget_s=budget_s)
    if dry_run and as_json:
        print_json(forecast(plan.job) | {"changes": plan.changes, "new_settings": plan.new_settings})
        return
    if dry_run:
        _print_changes(plan.changes)
        show_plan(plan.job)
        return
    place = plan.new_folder()
    with measuring(place, resumes=False) as show:
        found = recheck(plan, place, show)
    if as_json:
        print_json(found.model_dump())
    else:
        _print(found)
    raise typer.Exit(found.exit_code)


def _print_changes(changes: list[str]) -> None:
    from mtptune.cli.output import print_line

    print_line(f"Changed since the run: {'; '.join(changes) or 'nothing that mtptune can see'}.\n")


def _print(found: "Rechecked") -> None:
    from mtptune.cli.output import out, print_findings, print_line
    from mtptune.flags.commands.quoting import for_this_shell
    from mtptune.report import wording as say
    from mtptune.report.widgets import table

    headline = {"holds": "No loss was found", "unknown": "Could not tell whether it still holds"}.get(
        found.verdict, "It no longer holds"
    )
    print_line(f"{headline}, in {say.count(found.launches, 'launch')}.", style="bold")
    _print_changes(found.changes)
    then, now = found.then, found.now
    figures = {
        "Gain over the baseline": (then.gain, now.gain, found.gain_kept),
        "Decode tok/s": (then.decode_tps, now.decode_tps, found.speed_kept),
    }
    rows = [
        (name, f"{old:.2f}", f"{new:.2f}", f"{kept.gain:.2f} ({say.span(kept.gain_low, kept.gain_high)})")
        for name, (old, new, kept) in figures.items()
        if old and new and kept.gain
    ]
    if rows:
        out.print(table(("", "Then>", "Now>", "Kept, on the same prompts (95% interval)"), rows), "")
    print_findings(found.findings)
    if now.argv != then.argv and found.verdict != "not_starting":
        print_line("The command, as it is now written:", style="bold")
        print_line(for_this_shell(now.command), style="cyan")
    print_line(f"Its samples and logs are in {found.folder}", style="dim")
