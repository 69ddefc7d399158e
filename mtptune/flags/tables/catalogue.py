"""The flags of both engines: their spellings, values and roles, as listed in catalogue.txt."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

_DIALECT_OF_LETTER = {"I": "ik", "J": "ik-june", "P": "mainline-9222", "M": "mainline"}
_VALUE_COUNTS = {"none": 0, "int": 1, "number": 1, "text": 1, "two": 2}


@dataclass(frozen=True)
class Flag:
    name: str  # the canonical spelling
    spellings: Mapping[str, frozenset[str]]  # each with the dialects that take it
    role: str
    value: str  # none, int, number, text or two
    purpose: str  # may be empty

    @property
    def value_count(self) -> int:
        return _VALUE_COUNTS[self.value]

    def spelled_in(self, dialect: str) -> list[str]:
        return [spelling for spelling, dialects in self.spellings.items() if dialect in dialects]


def _read_entry(entry: str, role: str, letters: str, value: str) -> Flag:
    names, _, purpose = entry.partition(": ")
    spellings = {}
    for word in names.split():
        spelling, _, only = word.partition("/")
        spellings[spelling] = frozenset(_DIALECT_OF_LETTER[key] for key in (only or letters).strip("-"))
    return Flag(next(iter(spellings)), spellings, role, value, purpose)


def _read_entries() -> Iterator[Flag]:
    heading: list[str] = []
    for line in files(__package__).joinpath("catalogue.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            heading = line.strip("[]").split()
        elif line.startswith("-"):
            yield from (_read_entry(entry.strip(), *heading) for entry in line.split(";"))


@cache
def all_flags() -> tuple[Flag, ...]:
    return tuple(_read_entries())


@cache
def _by_spelling() -> dict[str, list[Flag]]:
    index: dict[str, list[Flag]] = {}
    for flag in all_flags():
        for spelling in flag.spellings:
            index.setdefault(spelling, []).append(flag)
    return index


def plain(word: str) -> str:
    """Both engines read underscores in a long flag as hyphens."""
    return word.replace("_", "-") if word.startswith("--") else word


def meanings(word: str) -> list[Flag]:
    """Every entry with this spelling. There are two where the engines disagree, as they do over --fit."""
    return _by_spelling().get(plain(word), [])


def lookup(word: str, dialect: str | None = None) -> Flag | None:
    """What `word` means in `dialect`, or else anywhere."""
    found = meanings(word)
    return next((flag for flag in found if dialect in flag.spellings[plain(word)]), next(iter(found), None))


def canonical(flag: str) -> str:
    """One long name for all of a flag's spellings. An unknown flag keeps its own."""
    known = lookup(flag)
    return known.name if known else plain(flag)


def role_of(word: str, dialect: str | None = None) -> str | None:
    known = lookup(word, dialect)
    return known.role if known else None


def looks_like_flag(word: str) -> bool:
    """False for values that start with a hyphen, such as -1 or "-t 4"."""
    return re.match(r"--?[A-Za-z][\w.-]*(=|\Z)", word) is not None
