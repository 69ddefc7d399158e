"""One launch as the checks see it. What several of them need is worked out once."""

from dataclasses import dataclass
from functools import cached_property

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.predict.memory import Memory, estimate_memory, is_mapped
from mtptune.flags.predict.placement import Placement, place
from mtptune.flags.predict.repack import repacked
from mtptune.flags.setup import no_gpu_reason, uses_gpu
from mtptune.flags.tables.settings import Settings
from mtptune.flags.with_defaults import Effective, effective
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Profile


@dataclass(frozen=True)
class Situation:
    settings: Settings
    model: ModelInfo | None
    profile: Profile | None
    caps: Capabilities
    draft: ModelInfo | None = None

    @property
    def ik(self) -> bool:
        return self.caps.family == "ik"

    @cached_property
    def run(self) -> Effective:
        return effective(self.settings, self.model, self.caps)

    @cached_property
    def placement(self) -> Placement | None:
        return place(self.model, self.settings, self.profile, self.caps) if self.model else None

    @cached_property
    def memory(self) -> Memory | None:
        if self.model is None:
            return None
        return estimate_memory(self.model, self.settings, self.profile, self.caps, self.draft)

    @property
    def on_gpu(self) -> bool:
        """A GPU is in use; or nothing is known of the machine, and the settings ask for one."""
        if uses_gpu(self.settings, self.profile, self.caps):
            return True
        return bool(self.settings.gpu_layers) and not no_gpu_reason(self.settings, self.profile, self.caps)

    @property
    def repacks(self) -> bool:
        """Repacking, if on, converts something."""
        return bool(
            self.model
            and self.placement
            and repacked(self.model, self.placement, self.settings, self.profile, self.caps)
        )

    @property
    def mapped(self) -> bool:
        if self.model and self.placement:
            return is_mapped(self.model, self.settings, self.placement, self.caps)
        return self.run.mmap
