"""What one build of llama-server accepts: read from its help, or built in for a dialect."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from mtptune.core.errors import InputError
from mtptune.flags.tables.catalogue import all_flags, lookup, plain
from mtptune.flags.tables.dialects import DIALECTS, Dialect
from mtptune.flags.tables.drafters import DrafterKind

_NAME = r"--?[A-Za-z][\w.-]*"
# The option column starts within ten characters of the margin; descriptions are indented much further.
_OPTION = re.compile(rf" {{0,9}}(?P<names>{_NAME}(?:(?:,\s*|\s+){_NAME})*),?(?P<hint> \S+)?")


@dataclass(frozen=True)
class Device:
    name: str  # in flags and logs, such as CUDA0
    model: str
    size_mib: int | None = None


@dataclass(frozen=True)
class Capabilities:
    dialect: str
    options: frozenset[str]  # every spelling that the build accepts
    spec_types: tuple[str, ...]  # by the names of the `spec` setting, except that ngram is ngram-mod
    gpu: bool | None = None  # has a GPU back end and sees a device
    isa: tuple[str, ...] | None = None
    valued: frozenset[str] = frozenset()  # the options that are shown with a value
    devices: tuple[Device, ...] = ()  # as far as the build names them
    from_binary: bool = False

    @property
    def traits(self) -> Dialect:
        return DIALECTS[self.dialect]

    @property
    def family(self) -> str:
        return self.traits.family

    @property
    def keeps_snapshots_in_ram(self) -> bool:
        """It can, for the snapshots of recurrent state to which a rejected draft rolls back."""
        return self.traits.saves_whole_states or self.has("--cpu-mtp")

    def runs(self, kind: DrafterKind) -> bool:
        return (kind.listed_as or kind.name) in self.spec_types and kind.name not in self.traits.idle_drafters

    def has(self, flag: str) -> bool:
        """Whether the build accepts this very spelling."""
        return plain(flag) in self.options

    def spelling(self, flag: str) -> str | None:
        """A spelling of `flag` that the build accepts, its own if possible."""
        known = lookup(flag, self.dialect)
        return next((word for word in (flag, *(known.spellings if known else ())) if self.has(word)), None)


@cache
def of_dialect(name: str) -> Capabilities:
    if name not in DIALECTS:
        raise InputError(f"There is no dialect '{name}'.", f"Use one of: {', '.join(DIALECTS)}.")
    spelled = [(word, flag) for flag in all_flags() for word in flag.spelled_in(name)]
    return Capabilities(
        dialect=name,
        options=frozenset(word for word, _ in spelled),
        spec_types=DIALECTS[name].drafters,
        valued=frozenset(word for word, flag in spelled if flag.value_count),
    )


def from_help(
    text: str, *, gpu: bool | None = None, isa: Iterable[str] | None = None, devices: tuple[Device, ...] = ()
) -> Capabilities:
    """Read the output of `llama-server --help`. Raises InputError if it is something else."""
    entries = {name: entry for entry in _entries(text) if not entry.removed for name in entry.names}
    if "--model" not in entries or "--ctx-size" not in entries:
        raise InputError(
            "The program's help is not that of llama-server.",
            "Give the path of llama-server from llama.cpp or ik_llama.cpp.",
        )
    spec_help = entries["--spec-type"].text if "--spec-type" in entries else ""
    marked = (row for row in DIALECTS.values() if all(re.search(mark, text) for mark in row.help_marks))
    dialect = max(marked, key=lambda row: len(row.help_marks))
    options = set(entries)
    if dialect.unlisted_flags:
        if gpu is None and "--gpu-layers" not in options:
            gpu = False
        present = (f for f in all_flags() if f.name in dialect.unlisted_flags or entries.keys() & f.spellings)
        options |= {word for flag in present for word in flag.spelled_in(dialect.name)}
    return Capabilities(
        dialect=dialect.name,
        options=frozenset(options),
        spec_types=_spec_types(spec_help, dialect, options),
        gpu=gpu,
        isa=None if isa is None else tuple(isa),
        valued=frozenset(name for name, entry in entries.items() if entry.valued),
        devices=devices,
        from_binary=True,
    )


@dataclass(frozen=True)
class _Entry:
    names: tuple[str, ...]
    valued: bool
    text: str

    @property
    def removed(self) -> bool:
        """Mainline goes on listing flags that it aborts on."""
        return "argument has been removed" in " ".join(self.text.split())


def _entries(text: str) -> Iterator[_Entry]:
    for block in re.split(r"\n(?= {0,9}\S)", text):
        if match := _OPTION.match(block.replace("\r", "")):
            yield _Entry(tuple(re.findall(_NAME, match["names"])), bool(match["hint"]), block)


def neutral_spec_name(name: str) -> str:
    """Mainline's draft-mtp is ik's mtp, and its draft-simple is ik's draft."""
    name = name.replace("_", "-")
    return "draft" if name == "draft-simple" else name.removeprefix("draft-")


def _spec_types(spec_help: str, dialect: Dialect, options: set[str]) -> tuple[str, ...]:
    listing = re.search(r"\bnone((?:\s*[,|]\s*[\w-]+)+)", spec_help)
    names = [neutral_spec_name(name) for name in re.findall(r"[\w-]+", listing[1])] if listing else []
    if dialect.inline_stages != "always" and "--model-draft" in options:
        names.append("draft")  # older builds draft whenever they are given a file
    if "--multi-token-prediction" in options:
        names.append("mtp")
    return tuple(dict.fromkeys(names))
