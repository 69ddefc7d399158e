"""Trouble with the host: threads, NUMA nodes and how the weights are loaded."""

from collections.abc import Iterator

from mtptune.core.findings import Finding
from mtptune.flags.predict.situation import Situation
from mtptune.flags.setup import cpu_nodes, fast_cores, size_text
from mtptune.flags.with_defaults import extra_values, has_extra

_MANY_THREADS = 32  # reports from large servers put the best decode speed at or below this
_LARGE_MIB = 32 * 1024


def divides_badly(threads: int) -> bool:
    """Attention heads and matrix rows come in even numbers, and a step waits for its slowest thread."""
    return threads > 8 and threads % 2 == 1


def _threads(case: Situation) -> Iterator[Finding]:
    profile, threads = case.profile, case.settings.threads
    cores = fast_cores(case.settings, profile) if profile else None
    if not profile or not cores or (case.placement and case.placement.kind == "gpu"):
        return
    fix = f"Use {cores} threads, and sweep downward from there."
    if threads is None and cores < (profile.cpu.performance_cores or profile.cpu.cores or 0):
        message = f"The engine counts all the machine's cores by default, and this server may use {cores}."
        yield Finding("too-many-threads", "warning", message, fix)
    elif threads and threads > cores:
        little = profile.cpu.efficiency_cores and threads <= (profile.cpu.usable_cores or 0)
        spill = "Efficiency cores will run the rest" if little else "The rest will share cores"
        message = f"{threads} threads are more than the {cores} physical performance cores that can be used."
        yield Finding(
            "too-many-threads", "warning", f"{message} {spill}, and each step waits for the slowest.", fix
        )
    elif threads and threads > _MANY_THREADS:
        message = (
            f"Decoding often fills the memory bus with fewer than {threads} threads, and slows beyond that."
        )
        yield Finding("threads-past-bandwidth", "note", message, "Let `mtptune sweep` try fewer.")


def _odd_threads(case: Situation) -> Iterator[Finding]:
    counts = (case.settings.threads, case.settings.batch_threads)
    if odd := next((count for count in counts if count and divides_badly(count)), None):
        yield Finding(
            "odd-thread-count",
            "warning",
            f"{odd} threads divide the work unevenly. An odd count has been seen to halve the speed.",
            f"Try a round count, such as {odd - odd % 4}.",
        )


def _numa(case: Situation) -> Iterator[Finding]:
    if case.placement and case.placement.kind == "gpu":
        return
    settings = case.settings
    policy = settings.numa not in (None, "off") or settings.numa_node is not None
    if not (len(cpu_nodes(case.profile)) > 1 if case.profile and case.profile.numa else policy):
        return
    direct = has_extra(settings, "-dio", "--direct-io") or "dio" in extra_values(
        settings, "-lm", "--load-mode"
    )
    if case.mapped and not direct:
        yield Finding(
            "numa-page-cache",
            "warning" if policy else "note",
            "A mapped model's pages stay on the NUMA node that first read them, whatever later runs ask for. "
            "One command can then give very different speeds, and NUMA trials are not independent.",
            "Before the first launch, and after a change of policy: "
            "`sync; echo 3 | sudo tee /proc/sys/vm/drop_caches`.",
        )
    elif settings.numa in (None, "off", "distribute") and settings.numa_node is None:
        yield Finding(
            "load-mode-numa",
            "warning",
            "Without mmap, the loading thread fills its own NUMA node, and the other nodes read from afar.",
            "Set numa=interleave, or load with mmap.",
        )


def _load_mode(case: Situation) -> Iterator[Finding]:
    memory = case.memory
    if memory and memory.fits_ram and memory.host_weights_mib > _LARGE_MIB and case.mapped:
        yield Finding(
            "load-mode",
            "note",
            f"With {size_text(memory.host_weights_mib)} of weights in RAM, the load mode can "
            "change decode speed, and the first request after a mapped load is slow.",
            "Compare mmap on and off with `mtptune sweep`, which discards the cold request.",
        )


def _instructions(case: Situation) -> Iterator[Finding]:
    isa = case.profile.cpu.isa if case.profile else []
    if case.ik and "avx" in isa and "avx2" not in isa:
        message = "ik_llama.cpp's fast kernels need AVX2, which this CPU lacks. It may crash or not build."
        yield Finding("ik-needs-avx2", "warning", message, "Use --engine mainline.")


CHECKS = (_threads, _odd_threads, _numa, _load_mode, _instructions)
