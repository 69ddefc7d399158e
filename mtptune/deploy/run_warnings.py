"""The warnings of a run that go wherever one of its commands goes."""

from collections.abc import Iterable

from mtptune.core.errors import InputError
from mtptune.core.findings import Finding
from mtptune.flags.candidate import Candidate
from mtptune.flags.capabilities import Capabilities
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.reading import read_settings
from mtptune.flags.rules.judge import judge
from mtptune.flags.setup import Setup
from mtptune.sweep.runs.output_findings import output_findings
from mtptune.sweep.runs.result import Entry, Result


def warnings_about(result: Result, entry: Entry, command: Command, caps: Capabilities) -> list[Finding]:
    seen = [f for f in result.findings if f.id == "chat-refused" and f.message.startswith(f"'{entry.label}'")]
    candidate = Candidate(Setup(caps), read_settings(command, caps).settings)
    foreseen = [ruling.finding for ruling in judge(candidate) if ruling.finding.id == "jinja-missing"]
    return [*output_findings(entry, result.baseline), *(seen or foreseen)]


def require_tested_context(warnings: Iterable[Finding]) -> None:
    """Raise InputError if these say that the command has not survived its context."""
    for finding in warnings:
        if finding.id in ("context-untested", "context-failed"):
            raise InputError(finding.message, "Repeat the sweep with a larger --budget, or add --force.")
