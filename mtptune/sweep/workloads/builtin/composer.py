"""What both kinds of session are made with: templates that name other templates, and messages of a size."""

from collections.abc import Callable, Sequence
from functools import cache

from mtptune.sweep.workloads.builtin.documents import Writer, records
from mtptune.sweep.workloads.prompt import Message, Messages


@cache
def _rules(filename: str) -> dict[str, list[str]]:
    """Each record is a name, then its templates: one a line, or with `---` between them."""
    bodies = (record.split("\n", 1) for record in records(filename))
    return {name: body.split("\n---\n" if "\n---\n" in body else "\n") for name, body in bodies}


class Composer(Writer):
    """A writer for which `<rule>` is one of that rule's templates, and `<3-9>` is a number."""

    def __init__(self, seed: str, lists: Sequence[str], filename: str) -> None:
        super().__init__(seed, lists)
        self._rules = _rules(filename)
        self._decks: dict[str, list[str]] = {}
        self.fixed: dict[str, str] = {}  # slots that keep one value until they are set again

    def pick(self, items: Sequence[str]) -> str:
        return items[int(self._random() * len(items))]

    def fix(self, **templates: str) -> None:
        for slot, template in templates.items():
            self.fixed[slot] = self.expand(template)

    def _value(self, slot: str) -> str:
        if slot in self.fixed:
            return self.fixed[slot]
        if "|" in slot:
            return self.pick(slot.split("|"))
        if slot in self._rules:
            # Dealt like cards, so that no template comes twice before all have come once.
            if not self._decks.get(slot):
                self._decks[slot] = self.shuffled(self._rules[slot])
            return self.expand(self._decks[slot].pop())
        if slot[0].isdigit():
            return str(self._number(*map(int, slot.split("-"))))
        return super()._value(slot)


def joined(piece: Callable[[], str], separator: str, chars: int) -> str:
    """As many whole pieces as come nearest to `chars`, and at least one."""
    text = piece()
    while len(text) + len(more := separator + piece()) / 2 < chars:
        text += more
    return text


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def size_chars(messages: Messages) -> int:
    """The contents and the calls' arguments, which is where an edit's text is."""
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return sum(len(m["content"]) for m in messages) + sum(len(c["function"]["arguments"]) for c in calls)
