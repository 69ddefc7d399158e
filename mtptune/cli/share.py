from pathlib import Path
from typing import Annotated

import typer

from mtptune.cli import options
from mtptune.cli.export import Folder


def command(
    folder: Folder,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The profile to add to, or to create.")
    ],
    as_json: options.Json = False,
) -> None:
    """Add a confirmed sweep to a YAML profile that others can start from."""
    import shlex

    from mtptune.cli.output import print_findings, print_json, print_line
    from mtptune.deploy.sharing import share
    from mtptune.sweep.runs.folder import load_run

    done = share(load_run(folder), output)
    if as_json:
        print_json(
            {
                "path": str(output.absolute()),
                "created": done.created,
                "added": done.added,
                "result": done.result.model_dump(mode="json"),
                "findings": [finding.to_json() for finding in done.findings],
            }
        )
        return
    if done.created:
        print_line(f"Wrote {output} with the run's machine and its result.")
    else:
        print_line(f"Added the result to {output}." if done.added else f"{output} already holds this result.")
    settings = " ".join(f"{name}={value}".lower() for name, value in done.result.settings.items())
    print_line(f"Settings: {settings or 'the defaults'}")
    print_line(f"Others try it with: mtptune sweep MODEL -o DIR --profile {shlex.quote(output.name)}")
    print_findings(done.findings)
