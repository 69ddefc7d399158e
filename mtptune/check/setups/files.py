"""Telling which kind of file a text is, and finding its servers."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from mtptune.check.readers.pasted import Pasted
from mtptune.check.readers.shell import guess_shell, read_script
from mtptune.check.review import guess_family
from mtptune.check.setups import compose, llama_swap, preset, systemd
from mtptune.check.setups.entry import Entry, Layout, Setups, command_layout
from mtptune.core.errors import InputError, suggest
from mtptune.core.findings import Finding
from mtptune.core.secrets import is_secret
from mtptune.core.text import read_text
from mtptune.core.yamlfile import plain_indents
from mtptune.flags.commands.argv import Flags
from mtptune.flags.commands.quoting import quote_for

MAX_BYTES = 1 << 18  # far more than any script or configuration; guess
_SHELLS = {".bat": "cmd", ".cmd": "cmd", ".ps1": "powershell", ".sh": "posix"}
_KEY = r"""(?m)(?:^|[{{,])[ \t]*["']?(?:{})["']?[ \t]*:(?:\s|$)"""


def setup_text(path: Path) -> str:
    return read_text(path, "command file", max_bytes=MAX_BYTES)


def read_setup_file(path: Path) -> Setups:
    return read_setups(setup_text(path), path)


def read_setups(text: str, path: Path | None = None, shell: str | None = None) -> Setups:
    """`path` is where the text was read, if it was. Nothing in it is run."""
    # A secret stays a variable's name, so that it is not printed.
    environ = {name: value for name, value in os.environ.items() if not is_secret(name)}
    file = path or Path("server")
    unfenced = re.sub(r"(?m)^```.*", lambda fence: " " * len(fence[0]), text)
    if text.startswith("#!") or (found := _structured(unfenced, file, environ)) is None:
        return _script(text, path, shell or _SHELLS.get(file.suffix.lower()) or guess_shell(text), environ)
    if not found.entries:
        raise InputError(
            f"{path or 'The text'} reads as a {found.format} file, and starts no llama-server.",
            "If it starts a script, check that script.",
        )
    return found


def _structured(text: str, path: Path, environ: Mapping[str, str]) -> Setups | None:
    if re.search(r"(?m)^\s*(\[(Service|Container)\]|Environment(File)?=)", text):
        return systemd.read(text, path, environ)
    for read, top_key, own_key in ((compose.read, "services", "image"), (llama_swap.read, "models", "cmd")):
        if re.search(rf"""(?m)(^|\A\s*{{\s*)["']?{top_key}["']?\s*:""", text):
            return _read_yaml(read, text, path, environ)
        if re.search(_KEY.format(own_key), text):  # a part of such a file, or only JSON in a command
            with suppress(InputError):
                if (found := _read_yaml(read, text, path, environ)).entries:
                    return found
    return preset.read(text, path, environ) if path.suffix.lower() == ".ini" or _is_preset(text) else None


def _read_yaml(
    read: Callable[[str, Path, Mapping[str, str]], Setups], text: str, path: Path, environ: Mapping[str, str]
) -> Setups:
    try:
        return read(text, path, environ)
    except InputError:
        found = read(plain_indents(text), path, environ)
    message = "The file has tabs or no-break spaces where YAML takes none, so its own tool will refuse it."
    warning = Finding("typographic-characters", "warning", message, "They were read as plain spaces.")
    entries = [
        replace(entry, layout=Layout()) for entry in found.entries
    ]  # the places are the cleaned text's
    return Setups(found.format, entries, [warning, *found.findings])


def _is_preset(text: str) -> bool:
    lines = [preset.LINE.fullmatch(line) for line in text.split("\n")]
    return all(lines) and any(line and line["section"] for line in lines)


def _script(text: str, path: Path | None, shell: str, environ: Mapping[str, str]) -> Setups:
    folder = str(path.absolute().parent) if path else None
    own = {"~dp0": folder + os.sep, "PSScriptRoot": folder} if folder and shell != "posix" else {}
    entries, position, seen = [], 0, Counter[str]()
    for pasted in read_script(text, shell, dict(environ) | own):
        name = _name_of(pasted)
        seen[name] += 1
        layout = Layout()
        if pasted.statement and (start := text.find(pasted.statement, position)) >= 0:
            position = start + len(pasted.statement)
            new_line = {"posix": " \\", "cmd": " ^", "powershell": " `"}[shell]
            layout = command_layout(text, (start, position), partial(quote_for, shell), new_line=new_line)
        entries.append(Entry(name if seen[name] == 1 else f"{name}-{seen[name]}", pasted, layout, shell))
    return Setups("script", entries)


def _name_of(pasted: Pasted) -> str:
    args = pasted.command.args
    flags = Flags(pairwise(args))
    model = flags.value("--alias") or flags.value("--model") or flags.value("--hf-repo") or "server"
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", re.split(r"[/\\]", model)[-1]) or "server"


def only(setups: Setups, names: list[str]) -> Setups:
    """All of them, where none is named."""
    known = [entry.name for entry in setups.entries]
    for name in names:
        if name not in known:
            raise InputError(f"The file has no entry '{name}'.", suggest(name, known))
    return replace(setups, entries=[entry for entry in setups.entries if entry.name in (names or known)])


def family_of(setups: Setups, entry: Entry) -> str | None:
    """The engine that the entry was written for, if anything tells."""
    container, guessed = entry.pasted.container, guess_family(entry.pasted.command)
    if container and re.search(r"\bik[-_]?llama|ikawrakow", container.image, re.IGNORECASE):
        return "ik"
    is_mainline = setups.format == "preset" or (
        container and re.search("ggml-org|ggerganov", container.image)
    )
    return "mainline" if is_mainline else guessed
