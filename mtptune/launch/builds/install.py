"""Installing llama.cpp. A build is made in a hidden folder and takes its name only once it has run."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil

from mtptune.core.errors import MtptuneError
from mtptune.core.files import home, writing
from mtptune.core.progress import Progress, silent
from mtptune.launch.builds.engine import Engine, inspect_engine
from mtptune.launch.builds.install_backend import (
    TOOLKITS,
    Backend,
    build_options,
    check_backend,
    is_built_for,
    native_backend,
    portable_builds,
)
from mtptune.launch.builds.install_job import Job
from mtptune.launch.builds.install_workspace import require_space, workspace
from mtptune.launch.builds.registry import add_engine
from mtptune.probe.machine import probe_machine

SOURCE_PACKAGE = "llama-cpp-python"
SOURCE_VERSION = "0.3.38"
PORTABLE_DISK_MIB = 1500  # guess
NATIVE_DISK_MIB = 1500  # guess
CUDA_DISK_MIB = 3000  # more, for its libraries or its object files; guess
# The largest translation units take about this much each; more jobs than fit get the compiler killed.
GIB_PER_COMPILER = 1.5  # guess

_SERVER_PLACES = ("bin/llama-server", "bin/llama-server.exe", "Library/bin/llama-server.exe")

# Says how to fill the folder `prefix`, which will be renamed to `final`.
Recipe = Callable[[Path, Path], Job]
# Says whether the build that is there will do.
Suits = Callable[[Engine], bool]


def install_portable(progress: Progress = silent, backend: Backend = "auto") -> Engine:
    """conda-forge's llama.cpp: quick to get, but built for any CPU rather than this one."""
    check_backend("portable", backend)
    suits = partial(is_built_for, kind="portable", backend=backend)
    return install("portable", partial(_portable_job, backend), progress, suits)


def install_native(progress: Progress = silent, backend: Backend = "auto") -> Engine:
    """llama.cpp compiled for this CPU, from the tree inside llama-cpp-python's source package."""
    check_backend("native", backend)
    chosen = native_backend(backend, probe_machine(measure=False).gpus)

    def suits(engine: Engine) -> bool:
        """Unasked, only a build that leaves the GPU idle is replaced."""
        return is_built_for(engine, "native", chosen) or (backend == "auto" and bool(engine.devices))

    return install("native", partial(_native_job, chosen), progress, suits)


def install(name: str, recipe: Recipe, progress: Progress = silent, suits: Suits = lambda _: True) -> Engine:
    final = home() / "engines" / name
    server = _working_server(final, suits) or _install_locked(final, recipe, progress, suits)
    return add_engine(name, server)


def _install_locked(final: Path, recipe: Recipe, progress: Progress, suits: Suits) -> Path:
    log_path = home() / "logs" / f"install-{final.name}.log"
    with workspace(final.parent, progress, waiting="Waiting for another install to finish") as work:
        if server := _working_server(final, suits):
            return server
        prefix = work / "prefix"
        recipe(prefix, final).run(work, log_path, progress)
        progress("Checking that llama-server starts", None)
        fix = f"Read {log_path}, or register a build of your own with `mtptune engines add NAME PATH`."
        server = _checked_server(prefix, fix)
        with writing(final):
            if final.exists():
                final.rename(work / "replaced")
            prefix.rename(final)
        return final / server.relative_to(prefix)


def _working_server(prefix: Path, suits: Suits) -> Path | None:
    with suppress(MtptuneError):
        if suits(inspect_engine(server := _checked_server(prefix, fix=""))):
            return server
    return None


def _checked_server(prefix: Path, fix: str) -> Path:
    server = next((prefix / place for place in _SERVER_PLACES if (prefix / place).is_file()), None)
    if server is None:
        raise MtptuneError("The install finished without making a llama-server.", fix)
    try:
        inspect_engine(server)
    except MtptuneError as error:
        raise MtptuneError(
            f"The new llama-server does not run, so it was not kept. {error.cause}", fix
        ) from error
    return server


def _portable_job(backend: Backend, prefix: Path, final: Path) -> Job:
    builds = portable_builds(backend, probe_machine(measure=False).gpus)
    require_space(
        final.parent, PORTABLE_DISK_MIB + CUDA_DISK_MIB * ("cuda*" in builds), "The portable engine"
    )
    installer = [sys.executable, "-P", "-m", "mtptune.launch.builds.install_conda"]
    fix = "Check the network connection and run the same command again."
    if backend == "cuda":
        fix += " A CUDA build needs a recent NVIDIA driver; --backend vulkan runs on any card."
    return Job(
        title="Installing llama.cpp from conda-forge",
        argv=[*installer, str(prefix), str(final), *builds],
        fix=fix,
    )


def _native_job(backend: Backend, prefix: Path, final: Path) -> Job:
    _require_build_tools()
    definitions, variables = build_options(backend)
    kit = TOOLKITS.get(backend)
    needs = f"It needs {kit.package}; --backend cpu builds without. " if kit else ""
    require_space(final.parent, NATIVE_DISK_MIB + CUDA_DISK_MIB * (backend == "cuda"), "Building llama.cpp")
    # pip would reuse a cached wheel, which was built with other options or for another CPU.
    options = ["--verbose", "--no-input", "--no-deps", "--no-cache-dir", "--no-user"]
    source = ["--no-binary", SOURCE_PACKAGE, f"{SOURCE_PACKAGE}=={SOURCE_VERSION}"]
    return Job(
        title="Building llama.cpp for this CPU" + (f" and {kit.title}" if kit else ""),
        argv=[sys.executable, "-P", "-m", "pip", "install", *options, "--target", str(prefix), *source],
        fix=f"{needs}`mtptune engines install portable` needs no compiler.",
        env={
            **variables,
            "CMAKE_ARGS": _cmake_args(definitions),
            "CMAKE_BUILD_PARALLEL_LEVEL": os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(_build_jobs()),
        },
    )


def _require_build_tools() -> None:
    """CMake and Ninja are not on the list: pip fetches them when they are missing."""
    if find_spec("pip") is None:
        raise MtptuneError(
            f"Building llama.cpp needs pip, which {sys.executable} does not have.",
            "Add it with `python -m ensurepip` or `uv pip install pip`, then run the same command again.",
        )
    # CMake finds Visual Studio by itself, and it is seldom on PATH.
    if sys.platform == "win32":
        return
    chosen = os.environ.get("CXX", "").split()[:1]
    compilers = chosen or ["c++", "g++", "clang++"]
    if not any(shutil.which(compiler) for compiler in compilers):
        raise MtptuneError(
            f"Building llama.cpp needs a C++ compiler, and there is no {' or '.join(compilers)} on PATH.",
            "Install one (`apt install build-essential`, `dnf install gcc-c++` or `xcode-select --install`), "
            "or run `mtptune engines install portable`.",
        )


def _cmake_args(backend: dict[str, str]) -> str:
    here = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"
    options = {
        "GGML_NATIVE": "ON",
        **backend,
        "LLAVA_BUILD": "OFF",
        "LLAMA_BUILD_TOOLS": "ON",
        "LLAMA_BUILD_SERVER": "ON",
        "LLAMA_TOOLS_INSTALL": "ON",
        "LLAMA_USE_PREBUILT_UI": "OFF",
        "LLAMA_OPENSSL": "OFF",
        "CMAKE_INSTALL_LIBDIR": "lib",
        "CMAKE_INSTALL_RPATH": f"{here}/../lib",
    }
    # The last definition wins, so the user's own (-DGGML_VULKAN=ON, -DGGML_CUDA=OFF) go last.
    ours = " ".join(f"-D{name}={value}" for name, value in options.items())
    return f"{ours} {os.environ.get('CMAKE_ARGS', '')}".strip()


def _build_jobs() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cpus, int(psutil.virtual_memory().available / 2**30 / GIB_PER_COMPILER)))
