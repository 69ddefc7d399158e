"""The variables that a run's command is started with."""

import os

from mtptune.core.findings import Finding
from mtptune.launch.trust import RUN_FOLDER
from mtptune.sweep.runs.header import Header
from mtptune.sweep.runs.result import Entry


def variables_of(header: Header | None, entry: Entry) -> tuple[dict[str, str], list[Finding]]:
    """Return the variables to set for `entry`, and a warning for each of the run's that is left out."""
    inherited = header.environment if header else {}
    env = {name: value for name, value in inherited.items() if RUN_FOLDER.keeps_variable(name, value)}
    env |= entry.env
    return env, [
        Finding(
            "variable-left-out",
            "warning",
            f"{name}={value} was set during the measurement, and is not taken from a run folder.",
            "Set it yourself if the server needs it.",
        )
        for name, value in inherited.items()
        if name not in env and os.environ.get(name) != value
    ]
