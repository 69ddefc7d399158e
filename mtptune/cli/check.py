"""`mtptune check`: review a pasted command."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mtptune.cli import options
from mtptune.cli.run_options import Shell

if TYPE_CHECKING:
    from mtptune.check.command import Checkup
    from mtptune.check.trial_launch import Evidence

_MAX_BYTES = 1 << 18  # far more than any command or script; guess
_SHOWN_ITEMS = 8  # of a list; guess
# The facts worth a line on the screen; --json has them all.
_SHOWN_FACTS = (
    "outcome", "engine", "build", "arch", "gpus", "layers_offloaded", "threads", "n_ctx", "slots", "n_ubatch",
    "flash_attn", "mla", "repack", "mlock", "kv_mib", "cache_type_k", "cache_type_v", "model_buffers_mib",
    "spec_type", "draft_generated", "draft_accepted",
)  # fmt: skip


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="The command, in quotes or after --; or - to read stdin."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Read the command from a file or script.")
    ] = None,
    shell: Shell = None,
    engine: options.Engine = None,
    profile: options.Profile = None,
    run: Annotated[
        bool,
        typer.Option("--run", help="Launch its flags on a registered engine, and show which take effect."),
    ] = False,
    log: Annotated[
        Path | None,
        typer.Option("--log", metavar="FILE", help="Read a saved server log, with or without a command."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Review a pasted command flag by flag, and correct it for an engine."""
    from mtptune.check.command import check_command, check_log
    from mtptune.cli import output
    from mtptune.core.errors import InputError

    if run and log:
        raise InputError(
            "--run writes a log of its own, and --log reads a saved one.", "Give one of the two."
        )
    text = None if not words else words[0] if len(words) == 1 else shlex.join(words)
    pasted = _read_command(text, file)
    if pasted is not None:
        with output.progress() as progress:
            result = check_command(
                pasted, shell=shell, engine=engine, profile=profile, run=run, log=log, progress=progress
            )
    elif log:
        result = check_log(log)
    else:
        raise InputError(
            "There is nothing to check.", "Give a command in quotes, --file FILE, - or --log FILE."
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        _print(result)
    raise typer.Exit(int(result.has_error))


def _read_command(text: str | None, file: Path | None) -> str | None:
    from mtptune.core.errors import InputError
    from mtptune.core.text import decode, read_text

    if file and text is not None:
        raise InputError("There is both a command and --file.", "Give one of the two.")
    if file and str(file) != "-":
        return read_text(file, "command file", max_bytes=_MAX_BYTES)
    if not file and text != "-":
        return text
    data = sys.stdin.buffer.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise InputError("The input is too long to be a command.", "For a server's log, use --log FILE.")
    return decode(data)


def _print(result: "Checkup") -> None:
    from mtptune.cli.output import out, print_findings, print_line
    from mtptune.report.widgets import table

    if result.review:
        rows = [(flag.flag, flag.verdict, flag.why) for flag in result.review.flags]
        flags = table(("Flag", "Verdict", "Why"), rows, title=f"Review for {result.review.dialect}")
        flags.columns[0].max_width = out.width // 3
        flags.columns[1].min_width = len("rejected")
        out.print(flags, "")
    if result.evidence:
        _print_evidence(result.evidence)
    print_findings(result.findings)
    if result.corrected:
        print_line("\nCorrected command:", style="bold")
        print_line(result.corrected)


def _print_evidence(evidence: "Evidence") -> None:
    from mtptune.cli.output import out, print_line
    from mtptune.report.widgets import table

    facts = [
        (name, _shown(evidence.facts[name], name))
        for name in _SHOWN_FACTS
        if evidence.facts.get(name) is not None
    ]
    out.print(table(("Fact", "Value"), facts, title="What the log shows"), "")
    if evidence.effects:
        rows = [(e.setting, _shown(e.asked), _shown(e.in_effect), e.evidence) for e in evidence.effects]
        out.print(table(("Setting", "Asked", "In effect", "Evidence"), rows), "")
    if evidence.reply.get("drafted"):
        print_line(
            "In one short reply, {accepted} of {drafted} drafted tokens were accepted.".format(
                **evidence.reply
            )
        )
    print_line(f"Log: {evidence.log_path}\n")


def _shown(value: Any, name: str = "") -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items())
    if name == "layers_offloaded":
        return " of ".join(map(str, value))
    if isinstance(value, list):
        return ", ".join(map(str, value[:_SHOWN_ITEMS])) + (", ..." if len(value) > _SHOWN_ITEMS else "")
    return "unknown" if value is None else "yes" if value is True else "no" if value is False else str(value)
