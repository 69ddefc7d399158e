"""Options that several commands share, so that they read the same everywhere."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Write the result to stdout as JSON, and nothing else.")]
Draft = Annotated[
    Path | None, typer.Option("--draft", metavar="FILE", help="A draft model or separate MTP drafter (GGUF).")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Fix a setting, such as ctx=16384. May be repeated."),
]
Engine = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="ENGINE",
        help="A registered name, a path to llama-server, or a dialect (ik, mainline).",
    ),
]
Profile = Annotated[
    str | None,
    typer.Option("--profile", metavar="NAME|FILE", help="Plan for this machine profile instead of this one."),
]
