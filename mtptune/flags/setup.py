"""What a run cannot change: the build, the model and the machine. All but the build may be unknown."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from mtptune.flags.capabilities import Capabilities
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Gpu, Node, Profile

# For the driver's context and a scratch pool that grows with the first long prompt. Both engines' own margin.
VRAM_RESERVE_MIB = 1024


@dataclass(frozen=True, eq=False)
class Setup:
    build: Capabilities
    model: ModelInfo | None = None
    machine: Profile | None = None
    draft: ModelInfo | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    has_unread_draft: bool = False  # a command names a drafter's file that is not here

    @cached_property
    def gpus(self) -> list[Gpu]:
        """Cards, in preference to an integrated GPU. A build that was not inspected is taken to use them."""
        if self.machine is None or self.build.gpu is False:
            return []
        return [gpu for gpu in self.machine.gpus if not gpu.unified] or self.machine.gpus[:1]

    @property
    def is_unified(self) -> bool:
        return any(gpu.unified for gpu in self.gpus)

    @property
    def vram_budget_mib(self) -> float | None:
        """All cards' memory less the reserve. None for unified memory, and where a size is unknown."""
        if not self.gpus or any(gpu.unified or not gpu.vram_mib for gpu in self.gpus):
            return None
        return sum(max(0, (gpu.vram_mib or 0) - VRAM_RESERVE_MIB) for gpu in self.gpus)

    @cached_property
    def nodes(self) -> list[Node]:
        """The NUMA nodes on which the process may run."""
        if self.machine is None:
            return []
        allowed = set(self.machine.cpu.allowed_cpus or ())
        return [node for node in self.machine.numa if node.cpus and (not allowed or allowed & set(node.cpus))]

    @property
    def lock_limit_mib(self) -> float | None:
        if self.machine is None:
            return None
        return math.inf if self.machine.memory.memlock_unlimited else self.machine.memory.memlock_mib

    @property
    def isa(self) -> Collection[str] | None:
        """The build's instruction sets; where they are unknown, it is taken to be built for this CPU."""
        if self.build.isa is not None:
            return self.build.isa
        return (self.machine and self.machine.cpu.isa) or None
