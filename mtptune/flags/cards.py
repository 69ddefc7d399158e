"""The GPUs that a command will see, in the engine's order, and what each can spare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import digits

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.commands.argv import as_integer
from mtptune.probe.profile import Gpu, Profile

# For the driver's context and a scratch pool that grows with the first long prompt. Both engines' own margin.
VRAM_RESERVE_MIB = 1024

# Vulkan's variable is left out: its numbers are not the probe's, and the build's own list already obeys it.
_VISIBLE = {"nvidia": ("CUDA_VISIBLE_DEVICES",), "amd": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")}
_ORDER = "CUDA_DEVICE_ORDER"
_BACK_ENDS = {"amd": "ROCm", "apple": "MTL"}


@dataclass(frozen=True)
class Card:
    name: str  # the engine's, such as CUDA0
    gpu: Gpu

    @property
    def free_mib(self) -> int | None:
        """None for unified memory, and where the size is unknown."""
        size, free = self.gpu.vram_mib, self.gpu.free_mib
        return None if self.gpu.unified or not size else size if free is None else min(size, free)

    def budget_mib(self, reserve_mib: float = VRAM_RESERVE_MIB) -> float | None:
        return None if self.free_mib is None else max(0, self.free_mib - reserve_mib)


@dataclass(frozen=True)
class Buffers:
    """What an engine allocates on one device."""

    model_mib: float = 0
    context_mib: float = 0  # caches, recurrent state and its snapshots
    compute_mib: float = 0

    @property
    def total_mib(self) -> float:
        return self.model_mib + self.context_mib + self.compute_mib


def card_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that choose and order the cards."""
    names = (_ORDER, *(name for own in _VISIBLE.values() for name in own))
    return {name: environment[name] for name in names if name in environment}


def visible_cards(machine: Profile | None, build: Capabilities, env: Mapping[str, str]) -> list[Card]:
    """Cards, in preference to an integrated GPU. A build that was not inspected is taken to use them."""
    if machine is None or build.gpu is False:
        return []
    gpus = [gpu for gpu in machine.gpus if not gpu.unified] or machine.gpus[:1]
    if not gpus:  # the probe knows fewer makers than the engines do
        return [Card(one.name, Gpu(name=one.model, vram_mib=one.size_mib)) for one in build.devices]
    vendor = gpus[0].vendor or "nvidia"
    chosen = gpus
    for name in filter(env.__contains__, _VISIBLE.get(vendor, ())):
        chosen = _selected(chosen, env[name])
    # The build was asked under this process's variables, which a command's own may overrule.
    if len(chosen) == len(build.devices) and (listed := _as_listed([*chosen, *gpus], build)):
        return listed
    back_end = build.devices[0].name.rstrip(digits) if build.devices else _BACK_ENDS.get(vendor, "CUDA")
    return [Card(f"{back_end}{index}", gpu) for index, gpu in enumerate(chosen)]


def _selected(gpus: list[Gpu], listing: str) -> list[Gpu]:
    """The driver stops at the first entry that names no card. For a UUID, the fullest one has to stand in."""
    left, chosen = dict(enumerate(gpus)), []
    for entry in map(str.strip, listing.split(",")):
        index = as_integer(entry)
        if entry.startswith(("GPU-", "MIG-")) and left:
            index = min(left, key=lambda number: Card("", left[number]).free_mib or 0)
        if index is None or index not in left:
            break
        chosen.append(left.pop(index))
    return chosen


def _as_listed(gpus: list[Gpu], build: Capabilities) -> list[Card] | None:
    """In the build's own order, since CUDA puts the fastest card first. None unless each is found."""
    left, cards = list({id(gpu): gpu for gpu in gpus}.values()), []
    for device in build.devices:
        found = next((index for index, gpu in enumerate(left) if gpu.name == device.model), None)
        if found is None:
            return None
        cards.append(Card(device.name, left.pop(found)))
    return cards


def pinning_variables(cards: Sequence[Card], build: Capabilities, env: Mapping[str, str]) -> dict[str, str]:
    """What a command must carry for its cards to be these, in this order, wherever it is started from."""
    names = [card.gpu.name for card in cards]
    is_guessed = len(set(names)) > 1 and names != [device.model for device in build.devices]
    order = {_ORDER: "PCI_BUS_ID"} if is_guessed and cards[0].name.startswith("CUDA") else {}
    return order | card_variables(env) if cards else {}
