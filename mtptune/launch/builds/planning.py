"""From a model, an engine and a machine as the user names them to the setup that a proposal is made for."""

import os
from pathlib import Path

from mtptune.flags.cards import card_variables
from mtptune.flags.drafter_match import read_with_drafter
from mtptune.flags.setup import Setup
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.allocation import corrected
from mtptune.launch.builds.registry import find_capabilities
from mtptune.probe.machine import current_profile
from mtptune.probe.profile import Profile


def find_setup(
    model: Path, draft: Path | None, engine: str | None, machine: Profile | None, fixed: Settings
) -> tuple[Setup, str]:
    """With the program to put in a command. Without `machine` it is this one, and its build is asked."""
    target, drafter = read_with_drafter(model, draft)
    caps, program = find_capabilities(engine)
    setup = Setup(caps, target, machine or current_profile(), drafter, card_variables(os.environ))
    return setup if machine else corrected(setup, fixed, program), program
