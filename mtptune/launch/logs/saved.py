"""A log on disk, of any size."""

import re
from dataclasses import dataclass
from pathlib import Path

from mtptune.core.text import read_lines
from mtptune.launch.logs.facts import RUN_MARKS
from mtptune.launch.logs.text import without_envelopes
from mtptune.launch.logs.usage import Usage

_KEPT_PIECES = 8  # of about 1 MiB each
_MARKS = [re.compile(mark) for mark in RUN_MARKS]


@dataclass(frozen=True)
class SavedLog:
    text: str  # all of a short log; of a long one, its last start and its end
    usage: Usage  # of all of it


def read_saved(path: Path) -> SavedLog:
    usage, kept, start = Usage(), dict[int, str](), 0
    for index, raw in enumerate(read_lines(path, "log")):
        kept[index] = piece = without_envelopes(raw)
        usage.feed(piece)
        if any(mark.search(piece) for mark in _MARKS):
            start = index
        if len(kept) > _KEPT_PIECES:
            del kept[next(old for old in kept if not start - 1 <= old <= start + 2)]
    usage.finish()
    return SavedLog("".join(kept.values()), usage)
