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
    as_json: options.Json = False,
) -> None:
    """After an upgrade, see whether a run's winner still starts, drafts and gains. Exit 1 if not."""
    from mtptune.cli.output import print_json
    from mtptune.cli.running import measuring
    from mtptune.deploy.recheck import plan_recheck, recheck

    plan = plan_recheck(folder, engine=engine, model=model, prompts=prompts)
    place = plan.new_folder()
    with measuring(place, resumes=False) as show:
        found = recheck(plan, place, show)
    if as_json:
        print_json(found.model_dump())
    else:
        _print(found)
    raise typer.Exit(int(found.has_failed))


def _print(found: "Rechecked") -> None:
    from mtptune.cli.output import out, print_findings, print_line
    from mtptune.flags.commands.quoting import for_this_shell
    from mtptune.report import wording as say
    from mtptune.report.widgets import table

    headline = {"holds": "No loss was found", "unknown": "It could not be judged"}.get(
        found.verdict, "It no longer holds"
    )
    print_line(f"{headline}, in {say.count(found.launches, 'launch')}.", style="bold")
    print_line(f"Changed since the run: {'; '.join(found.changes) or 'nothing that mtptune can see'}.\n")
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
