"""The releases that have a folder here, and comparing their records with today's output."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Release:
    folder: Path

    @cached_property
    def offered(self):
        return json.loads((self.folder / "offered.json").read_text())

    @cached_property
    def answers(self):
        return json.loads((self.folder / "answers.json").read_text())

    @property
    def runs(self):
        return list(self.answers["runs"])

    @property
    def finished(self):
        return [name for name in self.runs if (self.folder / "runs" / name / "result.json").exists()]

    @property
    def interrupted(self):
        return [name for name in self.runs if name not in self.finished]


RELEASES = [Release(file.parent) for file in sorted(Path(__file__).parent.glob("*/offered.json"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.folder.name)


def each_offering(feature):
    """One test for each release that had this feature."""
    releases = [release for release in RELEASES if feature in release.offered]
    return pytest.mark.parametrize("release", releases, ids=lambda release: release.folder.name)


def each(name, listed):
    """One test for each release and each item of `listed(release)`."""
    cases = [pytest.param(r, item, id=f"{r.folder.name}-{item}") for r in RELEASES for item in listed(r)]
    return pytest.mark.parametrize(("release", name), cases)


def lost(old, new, path=""):
    """Where `new` lacks or changes a value of `old`. Added keys are no loss."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [p for key in old for p in lost(old[key], new.get(key, "absent"), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [p for i, item in enumerate(old) for p in lost(item, new[i], f"{path}[{i}]")]
    same = new == (pytest.approx(old) if isinstance(old, float) else old)
    return [] if same else [f"{path}: {old!r} -> {new!r}"]
