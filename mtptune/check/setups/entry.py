"""One server of a file, and where in that file its flags are written."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from mtptune.check.readers.pasted import Pasted
from mtptune.core.findings import Finding
from mtptune.flags.commands.argv import Words
from mtptune.flags.tables.catalogue import canonical, looks_like_flag, meanings

Span = tuple[int, int]
Quote = Callable[[str], str]

_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
_COMMENT = re.compile(r"(?m)(?:^|(?<=\s))#.*")
_CONTINUATIONS = ("\\", "^", "`")


@dataclass(frozen=True)
class Place:
    flag: str  # canonical
    whole: Span  # what goes when the flag does
    value: Span | None
    quote: Quote


@dataclass(frozen=True)
class Layout:
    """Only what belongs to this server alone: never a macro, an anchor or a shared section."""

    places: Sequence[Place] = ()
    end: int | None = None  # where more flags can go
    write: Callable[[Words], str] = " ".join  # the text that adds one flag there
    start: int | None = None  # where numactl can go
    # The whole file, with the shared text that holds these flags copied into this server.
    unshared: Callable[[Iterable[str]], str] | None = None


@dataclass(frozen=True)
class Entry:
    name: str
    pasted: Pasted
    layout: Layout = field(default_factory=Layout)
    shell: str = "posix"


@dataclass(frozen=True)
class Setups:
    format: str
    entries: Sequence[Entry]
    findings: Sequence[Finding] = ()


def left_out(names: Sequence[str]) -> list[Finding]:
    message = f"No llama-server was found in {', '.join(names)}, which is left out."
    return [Finding("entries-left-out", "note", message)] if names else []


def places_in(
    words: Sequence[tuple[str, Span]], quote: Quote, whole: Callable[[int, int], Span]
) -> list[Place]:
    """`whole` is given the index of a flag's first word and of its last."""
    places = []
    for index, (word, (start, end)) in enumerate(words):
        flag, equals, _ = word.partition("=")
        if not looks_like_flag(word):
            continue
        most = 0 if equals else max((meaning.value_count for meaning in meanings(flag)), default=0)
        last = index
        while last - index < most and last + 1 < len(words) and not looks_like_flag(words[last + 1][0]):
            last += 1
        value = words[last][1] if last == index + 1 else None
        if equals:
            value = (start + len(flag) + 1, end)
        places.append(Place(canonical(flag), whole(index, last), value, quote))
    return places


def command_layout(text: str, span: Span, quote: Quote, *, new_line: str | None = None) -> Layout:
    """Of a command line. Flags are added on lines of their own after `new_line`, if it has several."""
    raw = _COMMENT.sub(lambda comment: " " * len(comment[0]), text[span[0] : span[1]])
    found = [(word[0], (span[0] + word.start(), span[0] + word.end())) for word in _WORD.finditer(raw)]
    words = [word for word in found if word[0] not in _CONTINUATIONS]
    ends = (i for i, (word, _) in enumerate(words) if re.match(r'[\d&*]?[<>]|"?\$[@*]|%\*', word))
    words = words[: next(ends, None)]
    if not words:
        return Layout()

    def whole(first: int, last: int) -> Span:
        start, end = words[first][1][0], words[last][1][1]
        before = words[first - 1][1][1] if first else start
        after = words[last + 1][1][0] if last + 1 < len(words) else end
        starts_line = "\n" in text[before:start] or not first
        if starts_line and after > end and "\n" not in text[end:after]:
            return start, after
        if "#" in text[before:start]:
            return text.rfind("\n", 0, start), end
        return before, end

    end = words[-1][1][1]
    is_long = new_line is not None and "\n" in text[words[0][1][0] : end]
    gap = f"{new_line}\n{indent_at(text, end)}" if is_long else " "
    # The server's own words start after any variables that are set in front of it.
    start = next((at[0] for word, at in words if not re.match(r"\w+=|(exec|env|nohup)$", word)), None)
    return Layout(places_in(words, quote, whole), end, lambda group: gap + " ".join(map(quote, group)), start)


def indent_at(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip())]


def line_end(text: str, position: int) -> int:
    return end if (end := text.find("\n", position)) >= 0 else len(text)


def whole_lines(text: str, start: int, end: int) -> Span:
    return max(text.rfind("\n", 0, start), 0), line_end(text, end)
