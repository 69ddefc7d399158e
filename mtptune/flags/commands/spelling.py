"""The table between settings and flags. It is read in both directions, narrowed by what the build lists."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.commands.argv import Words
from mtptune.flags.tables.catalogue import canonical, plain
from mtptune.flags.tables.settings import KvType

ALL_LAYERS = 999
ANY = "{}"  # stands for the setting's own value
_IK_ONLY_KV_TYPES = ("q6_0", "q8_KV")


@dataclass(frozen=True)
class Row:
    """One way to write some settings. An empty `flags` is what the engine does unasked."""

    values: Mapping[str, Any]
    flags: tuple[Words, ...]
    family: str | None = None
    read_only: bool = False  # a synonym that is understood and never written

    def fits(self, caps: Capabilities) -> bool:
        needed = [group[0] for group in self.flags]
        if self.family not in (None, caps.family) or not all(map(caps.has, needed)):
            return False
        # Builds from before late 2025 take -fa without a value.
        return all(
            (len(group) > 1) == (plain(group[0]) in caps.valued)
            for group in self.flags
            if canonical(group[0]) == "--flash-attn"
        )


def _row(setting: str, value: Any, text: str = "", family: str | None = None, *, read: bool = False) -> Row:
    flags = tuple(tuple(part.split()) for part in text.split(", ") if part)
    return Row({setting: value}, flags, family, read)


def _load_mode(mode: str, **values: bool) -> Row:
    return Row(values, (("--load-mode", mode),))


# For each value, the first row that the build can take is written.
TABLE = (
    _row("threads", ANY, "-t {}"),
    _row("batch_threads", ANY, "-tb {}"),
    _row("ctx", ANY, "-c {}"),
    _row("batch", ANY, "-b {}"),
    _row("ubatch", ANY, "-ub {}"),
    _row("slots", ANY, "-np {}"),
    _row("gpu_layers", ALL_LAYERS, "-ngl all", "mainline", read=True),
    _row("gpu_layers", ANY, "-ngl {}"),
    _row("cpu_moe", 0),
    _row("cpu_moe", "all", "--cpu-moe"),
    _row("cpu_moe", ANY, "--n-cpu-moe {}"),
    _row("merge_up_gate", True, "--merge-up-gate-experts"),
    _row("merge_up_gate", False),
    _load_mode("mlock", mlock=True, mmap=False),
    _load_mode("mmap+mlock", mlock=True, mmap=True),
    Row({"mlock": True}, (("--load-mode", "mmap+mlock"),)),
    _load_mode("none", mmap=False),
    _load_mode("mmap", mmap=True),
    _row("mlock", True, "--mlock"),
    _row("mlock", False),
    _row("mmap", False, "--no-mmap"),
    _row("mmap", True, "--mmap"),
    _row("mmap", True),
    _row("repack", True, "--run-time-repack"),
    _row("repack", True, "--repack"),
    _row("repack", False, "--no-repack"),
    _row("repack", False, "", "ik"),
    _row("flash_attn", True, "-fa on"),
    _row("flash_attn", False, "-fa off"),
    _row("flash_attn", True, "-fa"),
    _row("flash_attn", False, "-no-fa"),
    _row("flash_attn", False),
    _row("flash_attn", True, "-fa auto", "ik", read=True),
    _row("flash_attn", True, "-fa 1", read=True),
    _row("flash_attn", False, "-fa 0", read=True),
    *(_row("flash_attn", True, f"-fa {word}", "mainline", read=True) for word in ("true", "enabled")),
    *(_row("flash_attn", False, f"-fa {word}", "mainline", read=True) for word in ("false", "disabled")),
    _row("mla", ANY, "-mla {}"),
    *(
        _row("kv_type", name, f"-ctk {name}, -ctv {name}", "ik" if name in _IK_ONLY_KV_TYPES else None)
        for name in get_args(KvType)
    ),
    _row("kv_offload", False, "--no-kv-offload"),
    _row("kv_offload", True, "--kv-offload"),
    _row("kv_offload", True),
    _row("numa", "off"),
    *(_row("numa", mode, f"--numa {mode}") for mode in ("distribute", "isolate", "numactl")),
)

TABLE_SETTINGS = tuple(dict.fromkeys(name for row in TABLE for name in row.values))


def rows_for(caps: Capabilities) -> list[Row]:
    return [row for row in TABLE if row.fits(caps)]


def write_values(values: Mapping[str, Any], caps: Capabilities) -> list[tuple[tuple[str, ...], list[Words]]]:
    """The flags for each setting, or group of settings, that the build can express."""
    left = {name: value for name, value in values.items() if name in TABLE_SETTINGS}
    written = []
    for row in rows_for(caps):
        matches = all(name in left and value in (ANY, left[name]) for name, value in row.values.items())
        if matches and not row.read_only:
            first, *_ = (left.pop(name) for name in row.values)
            flags = [tuple(word.format(first) for word in group) for group in row.flags]
            written.append((tuple(row.values), flags))
    return written


def kv_types(caps: Capabilities) -> list[str]:
    return [row.values["kv_type"] for row in rows_for(caps) if "kv_type" in row.values]
