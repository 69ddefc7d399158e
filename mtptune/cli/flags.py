"""mtptune flags: the command line for a model on this machine, with a reason for each flag."""

from pathlib import Path
from typing import Annotated

import typer

from mtptune.cli import options


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A GGUF file, or the first shard of one.")],
    draft: options.Draft = None,
    engine: options.Engine = None,
    profile: options.Profile = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Write the command line for a model, with a reason for each flag."""
    from mtptune.cli.output import print_json
    from mtptune.cli.plan_view import print_proposal
    from mtptune.flags.drafter_match import read_with_drafter
    from mtptune.flags.propose.proposal import propose
    from mtptune.flags.setup import Setup
    from mtptune.flags.tables.settings import Settings
    from mtptune.launch.builds.registry import find_capabilities
    from mtptune.probe.machine import resolve_profile

    fixed = Settings.from_assignments(assignments or ())
    target, drafter = read_with_drafter(model, draft)
    caps, program = find_capabilities(engine)
    proposal = propose(Setup(caps, target, resolve_profile(profile), drafter), fixed, program)
    if as_json:
        print_json(proposal.to_json())
    else:
        print_proposal(proposal)
