"""Trouble that can be seen before a launch. A check stays silent where it lacks the facts."""

from collections.abc import Callable, Iterator

from mtptune.core.findings import Finding, gravest_first
from mtptune.flags import hazards_host, hazards_memory, hazards_model
from mtptune.flags.capabilities import Capabilities
from mtptune.flags.effective import with_overrides
from mtptune.flags.settings import Settings
from mtptune.flags.situation import Situation
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Profile

_CHECKS: tuple[Callable[[Situation], Iterator[Finding]], ...] = (
    *hazards_model.CHECKS,
    *hazards_memory.CHECKS,
    *hazards_host.CHECKS,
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
