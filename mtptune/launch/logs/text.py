"""Undoing what terminals, consoles and locales do to an engine's log."""

import re
from collections import Counter

MAX_LINE = 2000  # longer lines are dumps of a request or a template

INTEGER = r"(\d{1,18})"
DECIMAL = r"(\d{1,18}(?:[.,]\d{1,18})?)"

_COLOURS = re.compile(r"(?:\x1b|#033|\\x1b|\\u001b)\[[0-9;?]{0,20}[A-Za-z]")
_LINE_START = re.compile(r"\| +\d|(?:llama|llm|ggml|load|print|common)_\w+: |INFO \[|\S*\d[.:]\d\d[.:]\d")


def number(text: str) -> float:
    """Some locales print 3072,00."""
    return float(text.replace(",", "."))


def clean(text: str) -> str:
    """Plain, whole lines with single spaces."""
    plain = _COLOURS.sub("", text).replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    lines = _unwrapped([line[:MAX_LINE] for line in plain.split("\n")])
    return "\n".join(" ".join(line[:MAX_LINE].split()) for line in lines)


def line_at(text: str, position: int) -> str:
    end = text.find("\n", position)
    return text[text.rfind("\n", 0, position) + 1 : end if end >= 0 else None]


def _unwrapped(lines: list[str]) -> list[str]:
    """A console that wraps leaves many different lines of exactly its width, and hardly any longer."""
    widths = Counter(len(line) for line in set(lines) if 79 <= len(line) <= 300)
    width = max((each for each, count in widths.items() if count >= 3), default=0)
    if not width or sum(len(line) > width for line in lines) > widths[width] // 4:
        return lines
    joined: list[list[str]] = []
    for line in lines:
        if joined and len(joined[-1][-1]) == width and not _LINE_START.match(line):
            joined[-1].append(line)
        else:
            joined.append([line])
    return ["".join(parts) for parts in joined]
