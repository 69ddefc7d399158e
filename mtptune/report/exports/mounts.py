"""Where a container finds the files that its command names."""

import os
import re
from pathlib import Path

from mtptune.model.reader import shard_paths

_HOMES = (Path("/home"), Path("/Users"))


class Mounts:
    """Collects bind mounts, and gives each path's place in the container."""

    def __init__(self) -> None:
        self.sources: dict[str, Path] = {}  # by their place in the container
        self._folders: dict[tuple[Path, bool], str] = {}

    def place(self, value: str) -> str:
        """Mount a file's folder or, where that would not do, each of its shards alone."""
        name = re.sub(r":-?[\d.]+$", "", value)  # an adapter's scale
        path = Path(name)
        if not path.is_absolute():
            return value
        # A hub cache's files may be links into a sibling folder.
        root = next((up.parent for up in path.parents if up.name == "snapshots"), path.parent)
        shards = shard_paths(path)
        # A link may lead out of the folder, so its target is mounted under the link's name.
        by_file = _holds_too_much(root) or any(_is_linked(shard, root) for shard in shards)
        folder = self._folders.setdefault((root, by_file), f"/models{len(self._folders) or ''}")
        if by_file:
            for shard in shards:
                self.add(shard, f"{folder}/{shard.relative_to(root).as_posix()}")
        else:
            self.sources[folder] = root
        return f"{folder}/{path.relative_to(root).as_posix()}{value.removeprefix(name)}"

    def add(self, file: Path, inside: str) -> None:
        """Mount one file, or what it links to."""
        self.sources[inside] = _real(file)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


def _is_linked(path: Path, root: Path) -> bool:
    return _real(path) != _real(root) / path.relative_to(root)


def _holds_too_much(folder: Path) -> bool:
    """Return whether it is someone's home, or a folder above this user's."""
    real = _real(folder)
    return folder.parent in _HOMES or real == real.parent or _real(Path.home()).is_relative_to(real)
