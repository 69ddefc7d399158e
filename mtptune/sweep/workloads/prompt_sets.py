"""Which prompts a launch is sent. Searching and confirming draw on separate prompts."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from mtptune.core.errors import InputError, suggest
from mtptune.sweep.workloads.builtin.prompts import WORKLOADS, builtin_prompt
from mtptune.sweep.workloads.prompt import Prompt, asking

PROMPTS_PER_LAUNCH = 3  # at least, so that one void answer does not waste a launch
REASONING = "reasoning"
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class BuiltIn:
    names: tuple[str, ...] = WORKLOADS
    distinct_sets: int = 100  # this many consecutive sets share no prompt, and so may go to one process
    holds_out: bool = True  # the fresh sets are unseen by the search

    def __post_init__(self) -> None:
        for name in self.names:
            if name not in WORKLOADS:
                raise InputError(f"There is no built-in workload '{name}'.", suggest(name, WORKLOADS))

    def prompts(self, index: int, *, fresh: bool, aside: Collection[str] = ()) -> list[Prompt]:
        count = math.ceil(PROMPTS_PER_LAUNCH / len(self.names))
        numbers = [2 * (index * count + offset) + fresh for offset in range(count)]
        return [
            Prompt(f"{name}-{number}", name, asking(builtin_prompt(name, number)))
            for name in self.names
            for number in numbers
            if f"{name}-{number}" not in aside
        ]


class Own:
    """The user's prompts. With `split`, every other one is kept for confirmation, if there are enough.

    They are taken by length, so that the order of the file does not matter, and each half gets every kind.
    """

    def __init__(self, prompts: Sequence[Prompt], *, split: bool, in_file_order: bool = False) -> None:
        ordered = prompts if in_file_order else sorted(prompts, key=_by_length)
        names = tuple(dict.fromkeys(prompt.workload for prompt in prompts))
        self.names = names if in_file_order else tuple(sorted(names))
        self._count = math.ceil(PROMPTS_PER_LAUNCH / len(self.names))
        pools = [[prompt for prompt in ordered if prompt.workload == name] for name in self.names]
        fewest = min(map(len, pools))
        self.holds_out = split and fewest >= 2 * self._count
        self.distinct_sets = max(1, fewest // (2 if self.holds_out else 1) // self._count)
        self._pools = {
            fresh: [pool[fresh::2] if self.holds_out else pool for pool in pools] for fresh in (False, True)
        }
        if not in_file_order:
            self._pools = {fresh: list(map(_spread, halves)) for fresh, halves in self._pools.items()}

    def prompts(self, index: int, *, fresh: bool, aside: Collection[str] = ()) -> list[Prompt]:
        """The next in turn stands in for a prompt that is set `aside`."""
        chosen: list[Prompt] = []
        for pool in self._pools[fresh]:
            turns = (pool[(index * self._count + offset) % len(pool)] for offset in range(len(pool)))
            chosen += islice((prompt for prompt in turns if prompt.id not in aside), self._count)
        return chosen


def _by_length(prompt: Prompt) -> tuple[int, str]:
    text = json.dumps(prompt.messages, sort_keys=True)
    return len(text), text


def _spread(pool: list[Prompt]) -> list[Prompt]:
    """Any few in a row are spread evenly from short to long."""
    places = sorted(range(len(pool)), key=lambda turn: (0.5 + turn * _GOLDEN) % 1)
    return [prompt for _, prompt in sorted(zip(places, pool, strict=True))]


class WithReasoning:
    """For a model that thinks first. Its thoughts are drafted differently, so they are a workload apart."""

    def __init__(self, answers: BuiltIn | Own) -> None:
        self._answers = answers
        self.names = tuple(dict.fromkeys((*answers.names, REASONING)))
        self.holds_out, self.distinct_sets = answers.holds_out, answers.distinct_sets

    def prompts(self, index: int, *, fresh: bool, aside: Collection[str] = ()) -> list[Prompt]:
        answers, others = (self._answers.prompts(n, fresh=fresh, aside=aside) for n in (index, index + 1))
        turn = index % max(1, len(others))
        thoughts = [
            replace(prompt, id=f"{prompt.id}-{REASONING}", workload=REASONING, thinking=True)
            for prompt in (*others[turn:], *others[:turn])
            if f"{prompt.id}-{REASONING}" not in aside
        ]
        # The thought comes first, or n-grams could draft it from an answer to the same question.
        return thoughts[:1] + [replace(prompt, thinking=False) for prompt in answers]


Workloads = BuiltIn | Own | WithReasoning
