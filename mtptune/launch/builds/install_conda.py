"""Installs conda-forge's llama.cpp. Its arguments are PREFIX FINAL VERSION LEAVE_OUT BUILD...

It fills PREFIX with the first BUILD, a pattern such as cuda*, that this machine can have in that VERSION.
The package named LEAVE_OUT, if any, is not fetched.
Paths inside the files are written as FINAL, where the folder will be moved. This is a process of its own
because rattler's threads cannot be interrupted, and would go on writing after Ctrl-C.
"""

import asyncio
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import rattler
from rattler.exceptions import SolverError

CHANNEL = "conda-forge"


class _Reporter(rattler.InstallerReporter):
    """Counts bytes rather than packages, as one maths library is most of the download."""

    def __init__(self, records: list[rattler.RepoDataRecord]) -> None:
        self.total_mib = max(1, sum(record.size or 0 for record in records) >> 20)
        self.received: dict[int, int] = {}
        self.shown_mib = -1

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self.received[download_idx] = progress
        done_mib = sum(self.received.copy().values()) >> 20
        if done_mib > self.shown_mib:
            self.shown_mib = done_mib
            sys.stdout.write(f"[{done_mib}/{self.total_mib}] MiB\n")


async def _solve(cache: Path, package: str, builds: Sequence[str]) -> list[rattler.RepoDataRecord]:
    virtual = rattler.VirtualPackage.detect()
    gateway = rattler.Gateway(cache_dir=cache)
    for spec in (f"{package} {build}" for build in builds):
        try:
            return await rattler.solve([CHANNEL], [spec], gateway=gateway, virtual_packages=virtual)
        except SolverError as error:
            print(f"No build matches '{spec}': {error}")
    raise LookupError(
        f"conda-forge has no build '{' or '.join(builds)}' of {package} that runs on this machine"
    )


async def _install(prefix: Path, final: Path, version: str, leave_out: str, builds: Sequence[str]) -> None:
    cache = Path(tempfile.mkdtemp(dir=prefix.parent))
    solved = await _solve(cache / "repodata", f"llama.cpp {version}", builds)
    records = [record for record in solved if record.name.normalized != leave_out]
    for record in records:
        print(record.file_name)
    await rattler.install(
        records,
        target_prefix=prefix,
        alternative_target_prefix=final,
        cache_dir=cache / "packages",
        execute_link_scripts=False,
        reporter=_Reporter(records),  # type: ignore[abstract]  # The hooks left out do nothing by default.
    )


def main(prefix: str, final: str, version: str, leave_out: str, *builds: str) -> int:
    try:
        asyncio.run(_install(Path(prefix), Path(final), version, leave_out, builds))
    except Exception as error:  # rattler's errors share no base class.
        print(error)
        print("error:", " ".join(str(error).rpartition("Caused by:")[2].split()))
        return 1
    return 0


if __name__ == "__main__":
    code = main(*sys.argv[1:])
    sys.stdout.flush()
    # rattler's threads may still call into Python while it shuts down, which aborts a finished install.
    os._exit(code)
