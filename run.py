"""Run mtptune from a checkout, on a machine that has only Python.

    python3 run.py demo      or any other mtptune command
    python3 run.py test      the test suite; further arguments go to pytest
    python3 run.py test --quick    those that start no server and need no download
    python3 run.py lint      ruff, mypy and the import rule

The first use makes .venv here and installs what is needed into it.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
QUICK = ["-m", "not real and not slow", "-n", "auto", "--maxprocesses", "4"]
# Real engines crawl when they share their cores, so their tests run alone.
PARTS = [["-m", "not real", "-n", "3", "--dist", "worksteal"], ["-m", "real"]]
LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])


def install(*, dev: bool) -> None:
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    stamp = VENV / "installed"
    if stamp.exists() and stamp.read_text() in {f"{wanted} dev", f"{wanted} dev" if dev else wanted}:
        return
    print(f"Installing mtptune and its libraries into {VENV}", file=sys.stderr)
    if not stamp.exists():
        shutil.rmtree(VENV, ignore_errors=True)  # what an interrupted first install left
        if subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
            sys.exit(
                "Python could not make a virtual environment. On Debian or Ubuntu, install python3-venv."
            )
    pip = [str(SCRIPTS / "python"), "-m", "pip", "install", "--quiet", "-e", ".[dev]" if dev else "."]
    if subprocess.call(pip, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The install failed; pip's message is above. Run this again once that is mended.")
    stamp.write_text(f"{wanted} dev" if dev else wanted)


def main(args: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file runs before any installer has checked)
        sys.exit("mtptune needs Python 3.11 or later.")
    task = args[0] if args else ""
    install(dev=task in ("test", "lint"))
    if task == "lint":
        return max(subprocess.call([str(SCRIPTS / tool), *rest], cwd=ROOT) for tool, *rest in LINTERS)
    if task == "test":
        words = [word for arg in args[1:] for word in (QUICK if arg == "--quick" else [arg])]
        parts = PARTS if set(words) <= {"-q", "-v", "-x"} else [[]]
        return max(subprocess.call([str(SCRIPTS / "pytest"), *part, *words], cwd=ROOT) for part in parts)
    command = [str(SCRIPTS / "mtptune"), *args]
    if os.name == "posix":
        os.execv(command[0], command)  # so that signals reach mtptune itself
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
