"""Instruction sets: from a CPU's flags to the profile's names, and which of them the engines use."""

from collections.abc import Collection

# Linux's spelling first, then those of py-cpuinfo on other systems.
_FLAGS = {
    "avx": ("avx", "avx1.0"),
    "avx2": ("avx2",),
    "fma": ("fma",),
    "f16c": ("f16c",),
    "avx_vnni": ("avx_vnni",),
    "avx512": ("avx512f",),
    "avx512_vnni": ("avx512_vnni", "avx512vnni"),
    "avx512_bf16": ("avx512_bf16", "avx512bf16"),
    "amx": ("amx_int8",),
    "neon": ("asimd", "neon"),
    "dotprod": ("asimddp",),
    "i8mm": ("i8mm",),
    "sve": ("sve",),
}

# ik_llama.cpp's own matrix kernels (ggml/src/iqk) have no code for these; llama.cpp uses every set above.
MAINLINE_ONLY = frozenset({"amx", "i8mm", "sve"})


def isa_from_flags(flags: Collection[str]) -> list[str]:
    return [name for name, spellings in _FLAGS.items() if any(flag in flags for flag in spellings)]
