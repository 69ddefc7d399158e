"""Taking a request's own text out of what a server says about it."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

ECHO_CHARS = 20  # a few words: a shorter match is more likely chance than a quotation


def without_echo(said: str, request: bytes) -> str:
    """Return `said` with "[prompt]" for each passage that it shares with the JSON `request`."""
    sent = " ".join(" ".join(_texts(json.loads(request or b"null"))).split())
    echoed: set[int] = set()
    for start in range(len(said) - ECHO_CHARS + 1):
        if said[start : start + ECHO_CHARS] in sent:
            echoed.update(range(start, start + ECHO_CHARS))
    runs = groupby(range(len(said)), key=echoed.__contains__)
    return "".join("[prompt]" if is_echo else "".join(said[at] for at in run) for is_echo, run in runs)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
