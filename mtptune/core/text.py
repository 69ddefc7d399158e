"""Reading text as editors, shells and Windows really save it."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mtptune.core.errors import InputError

MIB = 1 << 20
_MAX_BYTES = 64 * MIB  # guess: more than any prompt file or log; only this much decides an encoding
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def _encoding(data: bytes, *, legacy: bool) -> str:
    """`legacy` allows cp1252. It is off for logs, where one torn character would pass for that."""
    import chardet  # slow to import, and most importers of this module never read a file

    encoding = chardet.detect(
        # Runs of zeros, as a crash leaves them, would pass for UTF-16.
        data[:_MAX_BYTES].replace(bytes(8), b"").rstrip(b"\x1a"),
        max_bytes=_MAX_BYTES,
        include_encodings=(*_UNICODE, "cp1252") if legacy else _UNICODE,
        no_match_encoding="utf-8",
    )["encoding"]
    return encoding if encoding and encoding != "ascii" else "utf-8"


def decode(data: bytes) -> str:
    """Text with plain newlines and no byte order mark or DOS end-of-file mark."""
    text = data.decode(_encoding(data, legacy=True), errors="replace")
    return text.lstrip("\ufeff").rstrip("\x1a\0").replace("\r\n", "\n").replace("\r", "\n")


def stream_text(file: IO[bytes], sniff_bytes: int) -> Iterator[str]:
    """What `decode` gives, in pieces. The first `sniff_bytes` of the seekable file decide its encoding."""
    encoding = _encoding(file.read(sniff_bytes), legacy=True)
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="replace") as text:
        piece = text.read(MIB).lstrip("\ufeff")
        while following := text.read(MIB):
            yield piece
            piece = following
        yield piece.rstrip("\x1a\0")


def read_lines(path: Path, what: str) -> Iterator[str]:
    """Pieces of about 1 MiB that end with a line, from a file of any size or from a pipe."""
    try:
        with io.BufferedReader(io.FileIO(path), MIB) as file:
            text = io.TextIOWrapper(file, _encoding(file.peek(MIB), legacy=False), errors="replace")
            while piece := text.read(MIB):
                yield piece.lstrip("\ufeff") + text.readline(MIB)
    except OSError as error:
        raise _unreadable(path, what, error) from error


def encode_like(original: bytes, text: str) -> bytes:
    """With the encoding and the line ends of `original`."""
    encoding = _encoding(original, legacy=True)
    has_returns = "\r\n" in original.decode(encoding, errors="replace")
    return (text.replace("\n", "\r\n") if has_returns else text).encode(encoding, errors="replace")


def _unreadable(path: Path, what: str, error: OSError) -> InputError:
    return InputError(f"Cannot read the {what} {path}: {error.strerror}.", "Check the path.")


def read_text(path: Path, what: str, *, max_bytes: int = _MAX_BYTES) -> str:
    """The text of a user's file. `what` names it in messages, such as "prompt file"."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise _unreadable(path, what, error) from error
    if len(data) > max_bytes:
        raise InputError(
            f"{path} is larger than {max_bytes / MIB:g} MiB, the limit for a {what}.",
            "Check that it is the right file.",
        )
    return decode(data)
