"""Making a report fit to post: without prompts, answers, keys, or whose home a path is in."""

import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from mtptune.flags.commands.privacy import flag_values, is_key, is_own_text, without_logins
from mtptune.flags.tables.catalogue import canonical
from mtptune.report.document import CommandLine, Part
from mtptune.report.wording import shell_word
from mtptune.sweep.runs.folder import Run

# A path starts a word, or follows the `=`, `:` or `,` of an option or a list.
_START = r"(?<![\w.~-])"
_NAME = r"""[^/\\\s'":;,]+"""
_HOMES = re.compile(
    rf"""{_START}(?:
        (?:/var|/usr|/export)?/home/{_NAME}
      | (?:[A-Za-z]:|/mnt/[a-z])?[/\\]+Users[/\\]+(?:[^/\\'":;,\n]{{1,64}}?(?=[/\\])|{_NAME})
      | /root(?![\w.-])
    )""",
    re.VERBOSE,
)
_MOUNTS = re.compile(rf"{_START}((?:/run)?/media)/{_NAME}(?=/)")
# What follows these in a cause is the engine's or the model's own text, which may repeat a prompt.
_QUOTATION = re.compile(
    r"(refused the request(?: \(HTTP \d+\))?|does not fit the server's context|stopped on an exception"
    r"|The answer is not text|at their start): .*|(exited with code -?\d+) after: .*|\. Its last line: .*",
    re.DOTALL,
)
_QUERY = re.compile(r"""(://[^\s?'"]+)\?[^\s'"]+""")  # a signed address carries its key there


def public(parts: Sequence[Part], runs: Sequence[Run]) -> list[Part]:
    """Return the report of `runs` with every text in it redacted, plots included."""
    private = _private_values(runs)

    def text_of(text: str, is_command: bool) -> str:
        for flag, value in private:
            text = _without_value(text, flag, value, is_command=is_command)
        if is_command:
            return re.sub(r"(^| |=)'~/", r"\1~/'", redacted(text))  # a shell expands ~ only outside quotes
        return redacted(_QUOTATION.sub(lambda found: f"{found[1] or found[2] or ''}.", text))

    return [_with_texts(part, text_of) for part in parts]


def redacted(text: str) -> str:
    """Return `text` without home folders, and without the login and the query of an address."""
    with suppress(RuntimeError):  # an account without a home
        if len(Path.home().parts) > 1:
            text = re.sub(rf"{_START}{re.escape(str(Path.home()))}(?![\w.-])", "~", text)
    text = _MOUNTS.sub(r"\1/USER", _HOMES.sub("~", text))
    return _QUERY.sub(r"\1", without_logins(text))


def _private_values(runs: Sequence[Run]) -> list[tuple[str, str]]:
    """Return each flag that carries a key or the user's own text, with that value; the longest first."""
    commands: set[tuple[str, ...]] = set()
    for run in runs:
        commands |= {tuple(sample.argv) for sample in run.samples}
        if result := run.result:
            entries = (result.baseline, result.best, *result.comparisons, *result.by_workload.values())
            commands |= {tuple(entry.argv) for entry in entries}
    found = {
        (flag, value)
        for argv in commands
        for _, flag, value in flag_values(argv)
        if value.strip() and (is_key(flag) or is_own_text(flag, value))
    }
    return sorted(found, key=lambda pair: (-len(pair[1]), pair))


def _without_value(text: str, flag: str, value: str, *, is_command: bool) -> str:
    if flag not in text:
        return text
    variable = canonical(flag).lstrip("-").upper().replace("-", "_")
    stand_in = f'{flag} "${{{variable}:?}}"' if is_command else f"{flag} ..."
    for quote in (shell_word, shlex.quote, str):
        for written in (f"{flag} {quote(value)}", quote(f"{flag}={value}")):
            text = text.replace(written, stand_in)
    if is_command:
        return text
    # A label may hold the value cut short, or only what follows its last slash.
    starts = [*value.split()[:1], *Path(value).name.split()[:1]]
    cut_short = rf"""{re.escape(flag)}[ =]['"]?(?:{"|".join(map(re.escape, starts))}).*"""
    return re.sub(cut_short, lambda _: stand_in, text, flags=re.DOTALL)


def _with_texts(value: Any, change: Callable[[str, bool], str]) -> Any:
    """Return a part of a document with `change` applied to each text, and told whether it is a command."""
    if isinstance(value, str):
        return change(value, False)
    if isinstance(value, CommandLine):
        return CommandLine(change(value.caption, False), change(value.text, True))
    if isinstance(value, list | tuple):
        return type(value)(_with_texts(item, change) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _with_texts(getattr(value, f.name), change) for f in fields(value)})
    return value
