"""Changing one server's flags in a file's text, and nothing else in it."""

import re
from collections.abc import Iterable, Mapping

from mtptune.check.setups.entry import Layout, Span
from mtptune.flags.commands.argv import Words
from mtptune.flags.tables.catalogue import ADDS_UP, canonical

Uses = Mapping[str, list[Words]]  # by canonical flag, the uses that count


def uses_of(groups: Iterable[Words]) -> dict[str, list[Words]]:
    uses: dict[str, list[Words]] = {}
    for flag, *values in groups:
        group = (*flag.split("=", 1), *values)
        name = canonical(group[0])
        uses[name] = [*uses.get(name, ()), group] if name in ADDS_UP else [group]
    return uses


def differing(one: Uses, other: Uses) -> list[str]:
    def values(uses: Uses, name: str) -> list[Words]:
        return [group[1:] for group in uses.get(name, ())]

    return [name for name in {**one, **other} if values(one, name) != values(other, name)]


def edited(text: str, layout: Layout, present: Uses, wanted: Uses, prefix: Words = ()) -> str:
    """One attempt. A flag that comes from shared text is overridden if it can be, and otherwise stays."""
    changes: list[tuple[Span, str]] = []
    added = ""
    for name in differing(wanted, present):
        places, groups = [place for place in layout.places if place.flag == name], wanted.get(name, [])
        if places and (value := places[-1].value) and len(groups) == 1 and len(groups[0]) == 2:
            changes.append((value, places.pop().quote(groups[0][1])))
        else:
            added += "".join(map(layout.write, groups))
        changes += [(place.whole, "") for place in places]
    if layout.end is not None:
        changes.append(((layout.end, layout.end), added))
    if prefix and layout.start is not None and all(re.fullmatch(r"[\w=,./-]+", word) for word in prefix):
        changes.append(((layout.start, layout.start), " ".join(prefix) + " "))
    pieces, position = [], 0
    for (start, end), new in sorted(changes):
        pieces += [text[position:start], new]
        position = max(position, end)
    return "".join(pieces) + text[position:]
