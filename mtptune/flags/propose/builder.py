"""A proposal while it is being made: the settings so far, and the reason for each."""

from dataclasses import dataclass, field
from typing import Any

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.predict.memory import Memory, estimate_memory
from mtptune.flags.predict.placement import Placement, place
from mtptune.flags.rules.inert import inert_reason
from mtptune.flags.tables.settings import Settings
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Profile


@dataclass
class Plan:
    model: ModelInfo
    draft: ModelInfo | None
    profile: Profile
    caps: Capabilities
    fixed: Settings
    settings: Settings
    reasons: dict[str, str] = field(default_factory=dict)  # also for settings that are left out

    def is_fixed(self, name: str) -> bool:
        return getattr(self.fixed, name) is not None

    def choose(self, name: str, value: Any, reason: str) -> None:
        """What the user fixed is never changed."""
        if not self.is_fixed(name):
            self.settings = self.settings.model_copy(update={name: value})
            self.reasons[name] = reason

    def leave(self, name: str, reason: str) -> None:
        self.choose(name, None, reason)

    def leave_if_inert(self, name: str) -> bool:
        why = inert_reason(name, self.settings, self.model, self.profile, self.caps)
        if why:
            self.leave(name, sentence(why))
        return bool(why)

    def placement(self) -> Placement:
        return place(self.model, self.settings, self.profile, self.caps)

    def memory(self, **changes: Any) -> Memory:
        """The memory needed if `changes` were chosen."""
        allowed = {name: value for name, value in changes.items() if not self.is_fixed(name)}
        trial = self.settings.model_copy(update=allowed)
        return estimate_memory(self.model, trial, self.profile, self.caps, self.draft)


def sentence(clause: str) -> str:
    keeps_case = clause.startswith(("ik ", "n-gram"))
    return f"{clause if keeps_case else clause[0].upper() + clause[1:]}."
