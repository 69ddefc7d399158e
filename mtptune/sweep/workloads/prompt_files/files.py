"""The files behind a path: itself, a folder's, or a ZIP's."""

import io
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO

from mtptune.core.errors import InputError
from mtptune.core.text import MIB, stream_text
from mtptune.core.units import size_text
from mtptune.sweep.workloads.prompt_files.limits import MOST_BYTES, MOST_FILES, WHOLE_BYTES
from mtptune.sweep.workloads.prompt_files.remarks import Remark, Remarks

_OFFICE_MEMBERS = {"[Content_Types].xml", "mimetype"}  # Microsoft's files and OpenDocument's are ZIPs
# RuntimeError is how zipfile refuses a password or a kind of compression.
_READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class File:
    name: str  # within its folder or ZIP, if it is in one
    size_bytes: int
    open: Callable[[], IO[bytes]]

    def text(self) -> Iterator[str]:
        try:
            with self.open() as file:
                for piece in stream_text(file, self.size_bytes if self.size_bytes <= WHOLE_BYTES else MIB):
                    if "\0" in piece or piece.startswith("%PDF-"):
                        raise InputError("it is not a text file.", "Save the prompts as plain text or JSONL.")
                    yield piece
        except _READ_ERRORS as error:
            raise InputError(f"it cannot be read ({_reason(error)}).", "Check the file.") from error


@dataclass(frozen=True)
class Files:
    path: Path
    members: list[File]
    container: str | None = None  # "folder" or "ZIP"

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.members)


@contextmanager
def open_files(path: Path, remarks: Remarks) -> Iterator[Files]:
    archive = None
    try:
        if path.is_dir():
            files = _several(path, _in_folder(path, remarks), "folder")
        elif not path.is_file():
            files = Files(path, [_piped(path)])
        elif path.suffix.lower() == ".zip" or zipfile.is_zipfile(path):
            archive = zipfile.ZipFile(path)
            files = _several(path, _in_zip(path, archive, remarks), "ZIP")
        else:
            files = Files(path, [_on_disk(path, path.name)])
    except _READ_ERRORS as error:
        raise InputError(
            f"Cannot read the prompt file {path}: {_reason(error)}.", "Check the path."
        ) from error
    try:
        if files.size_bytes > MOST_BYTES:
            raise InputError(
                f"{path} holds {size_text(files.size_bytes / MIB)}, and the limit for prompts is "
                f"{size_text(MOST_BYTES / MIB)}.",
                "Give a part of it, such as the first lines of a recording.",
            )
        yield files
    finally:
        if archive:
            archive.close()


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _on_disk(path: Path, name: str) -> File:
    return File(name, path.stat().st_size, lambda: path.open("rb"))


def _piped(path: Path) -> File:
    with path.open("rb") as file:
        data = file.read(WHOLE_BYTES + 1)
    if len(data) > WHOLE_BYTES:
        raise InputError(
            f"{path} gives more than {size_text(WHOLE_BYTES / MIB)}, the limit for a pipe.",
            "Save the prompts to a file.",
        )
    return File(path.name, len(data), partial(io.BytesIO, data))


def _several(path: Path, found: Iterator[File], container: str) -> Files:
    members: list[File] = []
    for file in found:
        if len(members) == MOST_FILES:
            raise InputError(
                f"{path} holds more than {MOST_FILES:,} files, the limit for prompts.",
                "Give a folder that holds only the prompts.",
            )
        members.append(file)
    return Files(path, sorted(members, key=lambda file: file.name), container)


def _is_shown(name: str, remarks: Remarks) -> bool:
    hidden = [part for part in PurePath(name).parts if part.startswith(".") or part == "__MACOSX"]
    if hidden:
        remarks.add(Remark.HIDDEN, hidden[0])
    return not hidden


def _in_folder(path: Path, remarks: Remarks) -> Iterator[File]:
    remarks.place = path.name or str(path)
    for folder, inner, names in os.walk(
        path, onerror=lambda error: remarks.add(Remark.FILES, error.filename)
    ):
        links = [name for name in inner if Path(folder, name).is_symlink()]  # which walk does not follow
        inner[:] = sorted(name for name in inner if _is_shown(name, remarks))
        for file in (Path(folder, name) for name in sorted(names + links) if _is_shown(name, remarks)):
            name = file.relative_to(path).as_posix()
            if file.is_file():
                yield _on_disk(file, name)
            else:
                remarks.add(Remark.FILES, f"{name} (not a plain file)")


def _in_zip(path: Path, archive: zipfile.ZipFile, remarks: Remarks) -> Iterator[File]:
    if _OFFICE_MEMBERS.intersection(archive.namelist()):
        raise InputError(f"{path} is an office document.", "Save a spreadsheet as CSV, and a text as .md.")
    remarks.place = path.name
    for member in archive.infolist():
        if not member.is_dir() and _is_shown(member.filename, remarks):
            # zipfile unpacks no more than the size that a member states.
            yield File(member.filename, member.file_size, partial(archive.open, member))
