from pathlib import Path
from typing import Annotated, Literal

import typer

from mtptune.cli import options

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A finished run folder.")]
Workload = Annotated[
    str | None,
    typer.Option("--workload", metavar="NAME", help="Take this workload's winner instead of the mix's."),
]
Format = Literal["sh", "systemd", "llama-swap", "preset"]


def command(
    folder: Folder,
    format_: Annotated[
        Format, typer.Option("--format", metavar="sh|systemd|llama-swap|preset", help="What to write.")
    ] = "sh",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here instead of to stdout.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    workload: Workload = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What clients call the model.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option("--host", metavar="HOST", help="The address to listen on; 127.0.0.1 otherwise."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            "--port",
            metavar="PORT",
            min=1,
            max=65535,
            help="The port; 8080 otherwise, or llama-swap's choice.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's winner as a script, a systemd unit, a llama-swap entry or a preset."""
    from mtptune.cli.output import err, print_findings, print_json, print_line, print_utf8
    from mtptune.deploy.winner import read_winner
    from mtptune.report.exports.export import export, save
    from mtptune.sweep.runs.folder import load_run

    made = export(read_winner(load_run(folder), workload), format_, name=name, host=host, port=port)
    output = None if output == Path("-") else output
    if output:
        save(made, output, force=force)
    if as_json:
        print_json(
            {
                "format": made.format,
                "name": made.name,
                "text": made.text,
                "path": str(output.absolute()) if output else None,
                "findings": [finding.to_json() for finding in made.findings],
            }
        )
        return
    if output:
        print_line(f"Wrote {output}", console=err)
    else:
        print_utf8(made.text)
    print_findings(made.findings, console=err)
