"""Which prompts a launch is sent. Searching and confirming draw on separate prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mtptune.core.errors import InputError, suggest
from mtptune.sweep.workloads.builtin.prompts import WORKLOADS, builtin_prompt

PROMPTS_PER_LAUNCH = 3  # at least, so that one void answer does not waste a launch


@dataclass(frozen=True)
class Prompt:
    id: str
    workload: str
    messages: tuple[dict[str, Any], ...] = field(compare=False)
    sampling: dict[str, Any] = field(default_factory=dict, compare=False)
    fill_tokens: int | None = None  # cut the prompt to this length, or to what the context holds


def asking(text: str) -> tuple[dict[str, Any], ...]:
    return ({"role": "user", "content": text},)


@dataclass(frozen=True)
class BuiltIn:
    names: tuple[str, ...] = WORKLOADS
    distinct_sets: int = 100  # this many consecutive sets share no prompt, and so may go to one process
    holds_out: bool = True  # the fresh sets are unseen by the search

    def __post_init__(self) -> None:
        for name in self.names:
            if name not in WORKLOADS:
                raise InputError(f"There is no built-in workload '{name}'.", suggest(name, WORKLOADS))

    def prompts(self, index: int, *, fresh: bool) -> list[Prompt]:
        count = math.ceil(PROMPTS_PER_LAUNCH / len(self.names))
        numbers = [2 * (index * count + offset) + fresh for offset in range(count)]
        return [
            Prompt(f"{name}-{number}", name, asking(builtin_prompt(name, number)))
            for name in self.names
            for number in numbers
        ]


class Own:
    """The user's prompts. With `split`, every other one is kept for confirmation, if there are enough."""

    def __init__(self, prompts: Sequence[Prompt], *, split: bool) -> None:
        self.names = tuple(dict.fromkeys(prompt.workload for prompt in prompts))
        self._count = math.ceil(PROMPTS_PER_LAUNCH / len(self.names))
        self._pools = [[prompt for prompt in prompts if prompt.workload == name] for name in self.names]
        fewest = min(map(len, self._pools))
        self.holds_out = split and fewest >= 2 * self._count
        self.distinct_sets = max(1, fewest // (2 if self.holds_out else 1) // self._count)

    def prompts(self, index: int, *, fresh: bool) -> list[Prompt]:
        chosen = []
        for whole in self._pools:
            pool = whole[fresh::2] if self.holds_out else whole
            count = min(self._count, len(pool))
            chosen += [pool[(index * count + offset) % len(pool)] for offset in range(count)]
        return chosen


Workloads = BuiltIn | Own
