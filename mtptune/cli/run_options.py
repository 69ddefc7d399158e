"""The options that sweep, bench and ablate share."""

from pathlib import Path
from typing import Annotated

import typer

from mtptune.sweep.samples.objective import Objective

BUDGET = "8h"  # one night; guess
TOKENS = 128  # in each answer; guess
FEWEST_TOKENS = 8  # guess
ROUNDS = 6  # launches of each command in bench; guess


Out = Annotated[
    Path | None, typer.Option("-o", "--out", metavar="DIR", help="The run folder. The same folder resumes.")
]
Budget = Annotated[
    str,
    typer.Option(
        "--budget", metavar="TIME", help="The most time to take, such as 45m. It ends sooner if it can."
    ),
]
Prompts = Annotated[
    Path | None,
    typer.Option(
        "--prompts",
        metavar="FILE",
        help="Your own prompts: a recording, a chat export, JSONL, CSV, text or a folder.",
    ),
]
Workload = Annotated[
    list[str] | None,
    typer.Option(
        "--workload",
        metavar="NAME",
        help="Only this workload: edit, code, prose, summary, agent or chat. May be repeated.",
    ),
]
Depth = Annotated[
    list[str] | None,
    typer.Option("--depth", metavar="8k,32k", help="Measure with this many tokens already in the cache."),
]
Tokens = Annotated[
    int, typer.Option("--tokens", min=FEWEST_TOKENS, metavar="N", help="The length of each answer.")
]
Goal = Annotated[
    Objective,
    typer.Option(
        "--objective",
        metavar="|".join(Objective),
        help="Decode or prefill speed, request latency, tokens per joule, or a session's turn time.",
    ),
]
Sampling = Annotated[
    list[str] | None,
    typer.Option(
        "--sampling",
        metavar="KEY=VALUE",
        help="Such as temperature=0 for greedy; else as the command samples. May be repeated.",
    ),
]
Timeout = Annotated[
    str | None,
    typer.Option(
        "--timeout", metavar="TIME", help="A server silent this long has hung. By default it is learnt."
    ),
]
Pause = Annotated[
    str | None,
    typer.Option("--pause", metavar="TIME", help="Rest before each launch, for a machine that runs hot."),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the plan and its expected time, and launch nothing.")
]
Shell = Annotated[
    str | None,
    typer.Option(
        "--shell", metavar="posix|cmd|powershell", help="How the command is quoted. By default it is guessed."
    ),
]
OtherEngine = Annotated[
    str | None,
    typer.Option(
        "--engine", metavar="ENGINE", help="Run on this build instead of the command's own program."
    ),
]
