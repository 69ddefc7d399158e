"""The user's prompts: plain text, or JSON objects with `prompt` or chat `messages`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mtptune.core.errors import InputError
from mtptune.core.findings import Finding
from mtptune.core.text import read_text
from mtptune.sweep.workloads.prompt import Prompt, asking
from mtptune.sweep.workloads.sampling import KEYS, sampling_value

DEFAULT_WORKLOAD = "prompts"
MOST_WORKLOADS = 12  # every launch answers each of them; a guess

_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')
_SEPARATOR = re.compile(r"^[ \t]*---[ \t]*$", re.MULTILINE)
_GAP = re.compile(r"(?:[\s,\ufeff]|(?:#|//|```)[^\n]*)*")  # also comments and code fences
_DECODER = json.JSONDecoder(strict=False)
_SHAPE = 'Write each line as {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


@dataclass(frozen=True)
class PromptFile:
    prompts: list[Prompt]
    findings: list[Finding]
    format: str
    count: int
    with_tools: int
    with_system: int
    sessions: int


def read_prompts(path: Path) -> PromptFile:
    """The distinct prompts of a file, in its order."""
    text = read_text(path, "prompt file")
    if "\0" in text:
        raise InputError(f"{path} is not a text file.", "Save the prompts as plain text or JSONL.")
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text)
    prompts: dict[str, Prompt] = {}
    for line, item in _json_items(path, text) if is_json else _text_items(text):
        try:
            prompt = replace(_prompt(f"prompt-{len(prompts) + 1}", item), line=line)
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error.cause}", error.fix) from error
        prompts.setdefault(json.dumps(prompt.messages, sort_keys=True), prompt)
    if not prompts:
        raise InputError(f"{path} holds no prompts.", "Write one prompt on each line.")
    if len({prompt.workload for prompt in prompts.values()}) > MOST_WORKLOADS:
        raise InputError(
            f"{path} names more than {MOST_WORKLOADS} workloads.",
            "Give prompts of one kind the same workload.",
        )
    with_system = sum(prompt.messages[0]["role"] == "system" for prompt in prompts.values())
    return PromptFile(
        list(prompts.values()), [], "JSON" if is_json else "text", len(prompts), 0, with_system, 0
    )


def _text_items(text: str) -> Iterator[tuple[int, Any]]:
    is_separated = _SEPARATOR.search(text)
    line = 1
    for part in _SEPARATOR.split(text) if is_separated else text.split("\n"):
        if part.strip():
            yield line + part.count("\n", 0, len(part) - len(part.lstrip())), part.strip()
        line += part.count("\n") if is_separated else 1


def _json_items(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """One value after another, so that JSONL, an array and pretty-printed objects all read alike."""
    end, line = 0, 1
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line)
            problem = getattr(error, "msg", "too large or too deep")
            raise InputError(f"{path}, line {where}: not valid JSON ({problem}).", _SHAPE) from error
        is_chat = isinstance(value, list) and all(isinstance(one, dict) and "role" in one for one in value)
        if isinstance(value, list) and not (value and is_chat):
            yield from _elements(text, gap.end() + 1, line, len(value))
        else:
            yield line, value
        line += text.count("\n", gap.end(), end)


def _elements(text: str, end: int, line: int, count: int) -> Iterator[tuple[int, Any]]:
    """Of an array that is known to be sound, and whose bracket ends at `end`."""
    for _ in range(count):
        gap = _GAP.match(text, end)
        assert gap is not None
        item, end = _DECODER.raw_decode(text, gap.end())
        yield line + gap[0].count("\n"), item
        line += text.count("\n", gap.start(), end)


def _prompt(name: str, item: Any) -> Prompt:
    if isinstance(item, str | list):
        item = {"prompt" if isinstance(item, str) else "messages": item}
    fields = {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    if isinstance(text := fields.get("prompt"), str) and text.strip():
        messages = asking(text.strip())
    elif isinstance(fields.get("messages"), list):
        messages = _conversation(fields["messages"])
    else:
        raise InputError('there is no "prompt" or "messages" with text in it.', _SHAPE)
    sampling = {key: sampling_value(key, fields[key]) for key in KEYS if fields.get(key) is not None}
    workload = " ".join(str(fields.get("workload") or "").split()) or DEFAULT_WORKLOAD
    return Prompt(name, workload, messages, sampling)


def _conversation(messages: list[Any]) -> tuple[dict[str, Any], ...]:
    turns = [_turn(message) for message in messages]
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()  # a saved chat ends with the answer, which is what the model is to write
    if not turns:
        raise InputError("the messages ask nothing.", _SHAPE)
    return tuple(turns)


def _turn(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError('a message has no "role".', _SHAPE)
    content = message.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "\n".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str) and not message.get("tool_calls"):
        raise InputError("a message's content is not text.", "Leave out images and sound.")
    return message | {"role": message["role"].lower(), "content": content or ""}
