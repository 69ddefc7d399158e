"""Trouble that can be seen before a launch. A check stays silent where it lacks the facts."""

from collections.abc import Callable, Iterator

from mtptune.core.findings import Finding, gravest_first
from mtptune.flags.capabilities import Capabilities
from mtptune.flags.predict.situation import Situation
from mtptune.flags.rules import host, memory, model
from mtptune.flags.tables.settings import Settings
from mtptune.flags.with_defaults import with_overrides
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Profile

_CHECKS: tuple[Callable[[Situation], Iterator[Finding]], ...] = (
    *model.CHECKS,
    *memory.CHECKS,
    *host.CHECKS,
)


def hazards(
    settings: Settings,
    model: ModelInfo | None,
    profile: Profile | None,
    caps: Capabilities,
    draft: ModelInfo | None = None,
) -> list[Finding]:
    """The gravest first."""
    situation = Situation(settings, model and with_overrides(model, settings), profile, caps, draft)
    return gravest_first(finding for check in _CHECKS for finding in check(situation))
