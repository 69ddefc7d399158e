"""Adding a result to a profile's text, so that its owner's comments and layout survive."""

import json
import re
import stat
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from mtptune.core.errors import InputError
from mtptune.core.files import home, write_atomic, write_failure
from mtptune.core.text import read_text
from mtptune.core.yamlfile import read_yaml
from mtptune.probe.profile import SharedResult


@contextmanager
def editing() -> Iterator[None]:
    """Two commands that add to one file take turns. The lock is not left beside the user's file."""
    try:
        home().mkdir(parents=True, exist_ok=True)
        with FileLock(home() / ".share.lock"):
            yield
    except OSError as error:
        raise write_failure(Path(error.filename or home()), error) from error


def append_result(path: Path, result: SharedResult) -> None:
    """`path` holds a valid profile. It is replaced only by text that reads back as itself plus `result`."""
    file = read_yaml(path, "profile")
    assert isinstance(file.root, yaml.MappingNode)
    item = result.model_dump(mode="json")
    text = _with_item(read_text(path, "profile").rstrip("\n") + "\n", file.root, item)
    if _read_back(text) != file.data | {"results": [*(file.data.get("results") or []), item]}:
        raise InputError(
            f"Cannot add to the results in {path} without disturbing the rest, so it is unchanged.",
            "Write the list out plainly under 'results:', or choose a new file with -o.",
        )
    if b"\r\n" in path.read_bytes().replace(b"\0", b""):
        text = text.replace("\n", "\r\n")
    mode = stat.S_IMODE(path.stat().st_mode)
    write_atomic(path.resolve(), text, mode=mode)
    path.chmod(mode)  # the umask may have narrowed it


def _read_back(text: str) -> Any:
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        trial = Path(folder) / "profile.yaml"
        write_atomic(trial, text)
        return read_yaml(trial, "profile").data
    return None


def _with_item(text: str, root: yaml.MappingNode, item: dict[str, Any]) -> str:
    key, results = next((pair for pair in root.value if pair[0].value == "results"), (None, None))
    block, flow = yaml.safe_dump([item], sort_keys=False, allow_unicode=True), json.dumps(item)
    margin = " " * root.start_mark.column
    if results is None or key is None:
        if root.flow_style:
            end = _offset(text, root.value[-1][1].end_mark)
            return f'{text[:end]}, "results": [{flow}]{text[end:]}'
        end = _line_start(text, root.end_mark.line)
        return text[:end] + textwrap.indent(f"results:\n{block}", margin) + text[end:]
    start, end = _offset(text, results.start_mark), _offset(text, results.end_mark)
    if isinstance(results, yaml.SequenceNode) and results.value:
        if results.flow_style:
            end = _offset(text, results.value[-1].end_mark)
            return f"{text[:end]}, {flow}{text[end:]}"
        end = _line_start(text, results.end_mark.line)
        return text[:end] + textwrap.indent(block, " " * results.start_mark.column) + text[end:]
    if root.flow_style:
        return f"{text[:start]}[{flow}]{text[end:]}"
    # An empty list or null gives way to a block; a comment beside it stays.
    after = text.index("\n", end) + 1
    comments = "".join(f" {comment}" for comment in re.findall("#.*", text[start:end]))
    head = text[:start].rstrip(" ") + comments + text[end:after]
    return head + textwrap.indent(block, margin) + text[after:]


def _line_start(text: str, line: int) -> int:
    return sum(len(earlier) + 1 for earlier in text.split("\n")[:line])


def _offset(text: str, mark: Any) -> int:
    """The parser saw each indent with its tabs expanded."""
    start = _line_start(text, mark.line)
    line = text[start:].partition("\n")[0]
    indent = line.removesuffix(line.lstrip(" \t\xa0"))
    return start + int(mark.column) - (len(indent.expandtabs(2)) - len(indent))
