"""Rules on what a build can read and run."""

from collections.abc import Iterator

from mtptune.flags.candidate import Candidate
from mtptune.flags.predict.placement import place
from mtptune.flags.rules.ruling import Ruling, fails, idle_when, rule, warning
from mtptune.flags.tables.dialects import DIALECTS
from mtptune.model.tensor_types import BY_NAME


@rule
def _tensor_types(c: Candidate) -> Iterator[Ruling]:
    for model in filter(None, (c.model, c.draft)):
        name = model.path.name
        if unknown := sorted(kind for kind in model.type_bytes if kind not in BY_NAME):
            message = f"{name} holds tensor types that no known build reads ({', '.join(unknown[:5])})."
            yield warning(
                "tensor-type-unknown", message, "Use the engine and version that its publisher names."
            )
        kinds = [BY_NAME[kind] for kind in sorted(model.type_bytes) if kind in BY_NAME]
        if foreign := [kind for kind in kinds if c.traits.family not in kind.engines]:
            other = DIALECTS[min(foreign[0].engines)]
            names = ", ".join(kind.name for kind in foreign)
            message = f"{name} holds {names} tensors, which only {other.project} reads."
            fix = f"Use --engine {other.name}, or another quantisation of the model."
            yield fails("tensor-type-unsupported", message, fix)


@rule
def _nonsense(c: Candidate) -> Iterator[Ruling]:
    fix = "Read a reply before you trust the speed, or use"
    if c.model and c.model.arch in c.traits.misread_archs:
        message = f"{c.traits.project} (August 2026) loads {c.model.arch} models without complaint,"
        message += " and then writes nonsense."
        yield warning("architecture-misread", message, f"{fix} --engine mainline.")
    on_gpu = {tensor.type_name for tensor in place(c).gpu} if c.model and c.traits.rewrites_in_place else ()
    if kinds := ", ".join(sorted(name for name in on_gpu if name.endswith(("_R4", "_R8", "_R16")))):
        message = f"{kinds} tensors are laid out for a CPU. Some GPU back ends turn them into nonsense."
        yield warning("interleaved-tensors-on-gpu", message, f"{fix} a file without _R4 and _R8 types.")


@rule
def _instructions(c: Candidate) -> Iterator[Ruling]:
    isa = c.machine.cpu.isa if c.machine else []
    if c.traits.needs_avx2 and "avx" in isa and "avx2" not in isa:
        message = "ik_llama.cpp's fast kernels need AVX2, which this CPU lacks. It may crash or not build."
        yield warning("ik-needs-avx2", message, "Use --engine mainline.")


@idle_when("--rope-cache")
def _retired(c: Candidate) -> str | None:
    return "ik no longer acts on it"
