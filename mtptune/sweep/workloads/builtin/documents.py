"""Reports to summarise: an opening written for each subject, then sections composed from its vocabulary."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

SLOT = re.compile(r"<([^<>\s=][^<>\n]*)>")  # so `a < b` and `a <= b` in code are not slots
_SENTENCE_START = re.compile(r"(?:^|(?<=\. ))[a-z]")
_COMMON = {
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday",
    "month": "January February March April May June July August September October November December",
}
_FIRST_NAMES = "Amara Ben Carmen Dmitri Elena Farid Grace Hugo Ines Jonas Keiko Liam Maya Noor Oscar Priya"
_LAST_NAMES = (
    "Adler Brown Costa Diaz Evans Fischer Gupta Hansen Ito Jones Khan Lopez Moreau Novak Okafor Park"
)
_PEOPLE_PER_REPORT = 5  # few enough that names recur


@cache
def records(filename: str, separator: str = "\n===\n") -> tuple[str, ...]:
    text = files(__package__).joinpath(filename).read_text(encoding="utf-8")
    return tuple(text.strip().split(separator))


def document(index: int) -> str:
    subjects = records("subjects.txt")
    title, opening, *lists = subjects[index % len(subjects)].splitlines()
    writer = Writer(index, lists)
    parts = [f"{title}\nWritten by {writer.fill('<name>, <date>')}", opening]
    for section in records("sections.txt"):
        heading, *templates = section.splitlines()
        sentences = " ".join(writer.shuffled(templates))
        parts.append(f"{heading}\n{writer.fill(sentences)}")
    return "\n\n".join(parts)


class Writer:
    """Fills `<a|b>` with one of its choices and `<kind>` with a phrase of that kind.

    Every template has a slot each few words, so that two reports share no run long enough for an n-gram
    drafter to follow. Only `random()` is used, as its sequence alone is the same in every Python version.
    """

    def __init__(self, seed: int | str, lists: Sequence[str]) -> None:
        self._random = random.Random(seed).random
        self._phrases = {kind: words.split() for kind, words in _COMMON.items()}
        for line in lists:
            kind, _, phrases = line.partition(": ")
            self._phrases[kind] = phrases.split("; ")
        people = zip(self.shuffled(_FIRST_NAMES.split()), self.shuffled(_LAST_NAMES.split()), strict=True)
        self._phrases["name"] = [" ".join(person) for person in people][:_PEOPLE_PER_REPORT]
        self._phrases = {kind: self.shuffled(phrases) for kind, phrases in self._phrases.items()}
        self._used: defaultdict[str, int] = defaultdict(int)

    def shuffled(self, items: Sequence[str]) -> list[str]:
        return sorted(items, key=lambda _: self._random())

    def expand(self, template: str) -> str:
        return SLOT.sub(lambda slot: self._value(slot[1]), template)

    def fill(self, template: str) -> str:
        return _SENTENCE_START.sub(lambda letter: letter[0].upper(), self.expand(template))

    def _number(self, low: int, high: int) -> int:
        return low + int(self._random() * (high - low + 1))

    def _value(self, slot: str) -> str:
        match slot:
            case "small":
                return str(self._number(2, 9))
            case "large":
                return str(self._number(120, 480))
            case "percent":
                return f"{self._number(4, 35)} percent"
            case "money":
                return f"{self._number(12, 190) * 100:,} euros"
            case "date":
                return f"{self._number(1, 28)} {self._value('month')}"
        if "|" in slot:
            return self.shuffled(slot.split("|"))[0]
        # In turn rather than at random, so that nobody argues with themselves.
        self._used[slot] += 1
        return self._phrases[slot][self._used[slot] % len(self._phrases[slot])]
