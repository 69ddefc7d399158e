"""What psutil and py-cpuinfo say, for systems without /sys and /proc."""

import platform
from collections.abc import Callable
from typing import Any, TypeVar

from mtptune.probe.cpu import tidy_name
from mtptune.probe.isa import isa_from_flags
from mtptune.probe.profile import Cpu, Memory
from mtptune.probe.programs import output_of
from mtptune.probe.sysfs import fields_of, label, whole_number

T = TypeVar("T")

_ARCHES = {"amd64": "x86_64", "arm64": "aarch64"}
_APPLE_FLAGS = {"hw.optional.arm.FEAT_DotProd": "asimddp", "hw.optional.arm.FEAT_I8MM": "i8mm"}


def portable_cpu() -> Cpu:
    import psutil

    info = _ask(_cpuinfo) or {}
    arch = _ARCHES.get(platform.machine().lower(), platform.machine().lower())
    sysctl = fields_of(output_of("sysctl", "hw") or "") if platform.system() == "Darwin" else {}
    flags = {
        *(info.get("flags") or ()),
        *(flag for key, flag in _APPLE_FLAGS.items() if sysctl.get(key) == "1"),
    }
    if arch == "aarch64":
        flags.add("asimd")  # part of the architecture
    fast, slow = (whole_number(sysctl.get(f"hw.perflevel{level}.physicalcpu")) for level in (0, 1))
    return Cpu(
        model=tidy_name(info.get("brand_raw")),
        arch=label(arch) if flags else None,  # a known architecture with no sets would read as "no AVX2"
        sockets=whole_number(sysctl.get("hw.packages")) or None,
        cores=_ask(lambda: psutil.cpu_count(logical=False)) or None,
        threads=_ask(psutil.cpu_count) or None,
        performance_cores=fast if slow else None,
        efficiency_cores=slow if fast and slow else None,
        usable_threads=_ask(lambda: len(psutil.Process().cpu_affinity())) or None,
        isa=isa_from_flags(flags),
    )


def portable_memory() -> Memory:
    import psutil

    def gib(size: Callable[[], int]) -> float | None:
        return _ask(lambda: round(size() / (1 << 30), 2))

    return Memory(
        total_gib=gib(lambda: psutil.virtual_memory().total),
        available_gib=gib(lambda: psutil.virtual_memory().available),
        swap_used_gib=gib(lambda: psutil.swap_memory().used),
    )


def _cpuinfo() -> dict[str, Any]:
    import cpuinfo  # the import itself raises on an architecture that it does not know

    return dict(cpuinfo.get_cpu_info())


def _ask(question: Callable[[], T]) -> T | None:
    try:
        return question()
    except Exception:  # both libraries raise all sorts on systems that they know less well
        return None
