"""Reading a safetensors file with NumPy alone. The official library needs torch for bfloat16."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy has no bfloat16, so it is carried as its bits.
_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Stored:
    """One tensor, still on disk."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def open(self) -> NDArray[Any]:
        """Mapped on its own, so that its pages leave our memory when the array is dropped."""
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)


def read_index(path: Path) -> dict[str, Stored]:
    """Raises ValueError for a file that is damaged or cut short."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if start > size:
            raise ValueError(f"{path.name} is not a safetensors file")
        header = json.loads(file.read(start - _LENGTH_BYTES))
    try:
        return {
            name: _stored(path, start, size, entry)
            for name, entry in header.items()
            if name != "__metadata__"
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path.name} has a header that cannot be read ({error!r})") from error


def _stored(path: Path, start: int, size: int, entry: dict[str, Any]) -> Stored:
    begin, end = entry["data_offsets"]
    dtype, shape = _TYPES[entry["dtype"]], tuple(entry["shape"])
    if begin < 0 or start + end > size or end - begin != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"{path.name} is damaged or cut short")
    return Stored(path, start + begin, dtype, shape)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
