"""Reading text as editors, shells and Windows really save it."""

import codecs
from pathlib import Path

from mtptune.core.errors import InputError

MIB = 1 << 20

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    """Text with plain newlines and no byte order mark or DOS end-of-file mark."""
    text = data.decode(_encoding(data), errors="replace")
    return text.lstrip("\ufeff").rstrip("\x1a\0").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS:
        if data.startswith(mark):
            return name
    # UTF-16 without a mark shows as zeros in every other byte.
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) // 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    # A log may hold one torn character among sound UTF-8; a legacy file has no sound ones.
    text = data.decode("utf-8", errors="replace")
    legacy = "\ufffd" in text and text.replace("\ufffd", "").isascii()
    return "cp1252" if legacy else "utf-8"


def read_text(path: Path, what: str, *, max_bytes: int = 64 * MIB) -> str:
    """The text of a user's file. `what` names it in messages, such as "prompt file"."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.", "Check the path.") from error
    if len(data) > max_bytes:
        raise InputError(
            f"{path} is larger than {max_bytes / MIB:g} MiB, the limit for a {what}.",
            "Check that it is the right file.",
        )
    return decode(data)
