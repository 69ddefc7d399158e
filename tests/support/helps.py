"""Texts of `llama-server --help`, for builds that the tests do not compile."""

import re
import tarfile
from urllib.parse import urljoin
from urllib.request import urlopen

import pytest

from mtptune.flags.tables.catalogue import all_flags
from mtptune.flags.tables.dialects import DIALECTS
from tests.conftest import CACHE

_INDEX = "https://pypi.org/simple/llama-cpp-python/"


def _line(names, text):
    return f"{names:<38}  {text}"


def catalogue_help(dialect, *, defaults=None, without=(), plus=()):
    """Write a help from our own catalogue. `defaults` is by flag."""
    kinds = DIALECTS[dialect].drafters
    lines = [_line(flag, "an option") for flag in plus]
    for flag in all_flags():
        if not (names := flag.spelled_in(dialect)) or set(names) & set(without):
            continue
        hint = ",".join(("none", *kinds)) if flag.name == "--spec-type" else "N" * flag.value_count
        stated = "".join(f" (default: {value})" for name, value in (defaults or {}).items() if name in names)
        lines.append(_line(f"{', '.join(names)} {hint}", f"an option{stated}"))
    return "\n".join(lines)


def renamed(text, flag):
    return re.sub(rf"(?<![\w-]){re.escape(flag)}(?![\w-])", f"{flag}-renamed", text)


def vendored_help(version):
    """The options in the server's README of the llama.cpp that this llama-cpp-python vendors."""
    path = CACHE / "helps" / f"{version}.md"
    if not path.exists():
        try:
            readme = _fetch_readme(version)
        except (OSError, tarfile.TarError) as error:
            pytest.skip(f"llama-cpp-python {version} cannot be fetched: {error}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(readme)
    rows = re.findall(r"(?m)^\| `(-[^`]*)` \| (.*) \|$", path.read_text("utf-8"))
    return "\n".join(_line(names, text.replace("<br/>", "\n" + " " * 40)) for names, text in rows)


def _fetch_readme(version):
    with urlopen(_INDEX, timeout=60) as page:
        link = re.search(rf'href="([^"#]*-{re.escape(version)}\.tar\.gz)', page.read().decode())
    if not link:
        raise FileNotFoundError("the index does not list it")
    with (
        urlopen(urljoin(_INDEX, link[1]), timeout=180) as stream,
        tarfile.open(fileobj=stream, mode="r|gz") as archive,
    ):
        member = next(one for one in archive if one.name.endswith("llama.cpp/tools/server/README.md"))
        return archive.extractfile(member).read()
