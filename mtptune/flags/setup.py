"""What a machine offers to one server: cores, nodes, RAM and the GPUs that the build can use."""

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.tables.settings import Settings
from mtptune.flags.with_defaults import extra_values, has_extra
from mtptune.probe.profile import Gpu, Node, Profile

# The driver's context and a scratch pool that grows with the first long prompt are in no printed size.
VRAM_RESERVE_MIB = 1024


def offload_gpus(profile: Profile | None, caps: Capabilities) -> list[Gpu]:
    """Cards, in preference to an integrated GPU. A build that was not inspected is taken to support them."""
    if profile is None or caps.gpu is False:
        return []
    return [gpu for gpu in profile.gpus if not gpu.unified] or profile.gpus[:1]


def uses_rpc(settings: Settings) -> bool:
    """The engine treats other machines as GPUs, of whose memory and speed the profile says nothing."""
    return has_extra(settings, "--rpc")


def no_gpu_reason(settings: Settings, profile: Profile | None, caps: Capabilities) -> str | None:
    """Why nothing can be offloaded; None where a GPU is, or may be, there."""
    if not uses_rpc(settings):
        if profile and not profile.gpus and not caps.gpu:
            return "this machine has no GPU"
        if caps.gpu is False:
            return "this build has no GPU back end, or sees no device"
    if "none" in extra_values(settings, "-dev", "--device"):
        return "the device is set to none"
    return None


def uses_gpu(settings: Settings, profile: Profile | None, caps: Capabilities) -> bool:
    """Layers are known to go to a GPU."""
    seen = bool(caps.gpu or offload_gpus(profile, caps) or uses_rpc(settings))
    return seen and settings.gpu_layers != 0 and not no_gpu_reason(settings, profile, caps)


def is_unified(profile: Profile | None, caps: Capabilities) -> bool:
    return any(gpu.unified for gpu in offload_gpus(profile, caps))


def vram_budget_mib(profile: Profile | None, caps: Capabilities) -> float | None:
    """All cards' memory less the reserve. None for unified memory, and where a size is unknown."""
    gpus = offload_gpus(profile, caps)
    if not gpus or any(gpu.unified or not gpu.vram_mib for gpu in gpus):
        return None
    return sum(max(0, (gpu.vram_mib or 0) - VRAM_RESERVE_MIB) for gpu in gpus)


def ram_budget_mib(profile: Profile | None, settings: Settings) -> float | None:
    """RAM less a share for the system. What happens to be free now is left out, so that plans repeat."""
    if profile is None:
        return None
    node = pinned_node(settings, profile)
    sizes = (profile.memory.total_gib, profile.memory.limit_gib, node.memory_gib if node else None)
    gib = min((size for size in sizes if size), default=None)
    return None if gib is None else 1024 * (gib - min(gib / 10, 4))


def cpu_nodes(profile: Profile) -> list[Node]:
    """The NUMA nodes on which the process may run."""
    allowed = set(profile.cpu.allowed_cpus or ())
    return [node for node in profile.numa if node.cpus and (not allowed or allowed & set(node.cpus))]


def pinned_node(settings: Settings, profile: Profile) -> Node | None:
    return next((node for node in profile.numa if node.id == settings.numa_node), None)


def fast_cores(settings: Settings, profile: Profile) -> int | None:
    """Physical performance cores that the server may run on."""
    cpu, nodes = profile.cpu, cpu_nodes(profile)
    cores = cpu.usable_performance_cores or cpu.usable_cores
    node = pinned_node(settings, profile) or (nodes[0] if nodes and settings.numa == "isolate" else None)
    if cores and node and len(nodes) > 1:
        return min(cores, node.cores or max(1, cores // len(nodes)))
    return cores


def lock_limit_mib(profile: Profile) -> float | None:
    return float("inf") if profile.memory.memlock_unlimited else profile.memory.memlock_mib


def size_text(mib: float) -> str:
    if mib >= 1024:
        return f"{mib / 1024:,.1f} GiB"
    return f"{mib:.0f} MiB" if mib >= 10 else f"{mib:.2g} MiB"
