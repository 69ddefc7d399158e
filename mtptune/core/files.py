"""Where the product keeps its state, and writing a file so that a crash cannot leave half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_data_path

from mtptune.core.errors import MtptuneError

OWNER_ONLY = 0o600  # for a file that holds what the user wrote


def home() -> Path:
    chosen = os.environ.get("MTPTUNE_HOME")
    return Path(chosen).expanduser().absolute() if chosen else user_data_path("mtptune")


def write_atomic(path: Path, text: str | bytes, *, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        with os.fdopen(descriptor, "wb") as file:
            file.write(text if isinstance(text, bytes) else text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_failure(path, error) from error
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_failure(path, error) from error


def write_failure(path: Path, error: OSError) -> MtptuneError:
    return MtptuneError(
        f"Cannot write {path}: {error.strerror or error}.",
        "Free some space or choose a place you can write to, then run the same command again.",
    )
