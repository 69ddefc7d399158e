from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from mtptune.cli import options

if TYPE_CHECKING:
    from collections.abc import Sequence

    from mtptune.core.findings import Finding
    from mtptune.launch.builds.engine import Engine

app = typer.Typer(help="Find, register and install llama-server builds.", rich_markup_mode=None)

Name = Annotated[str, typer.Argument(metavar="NAME", help="What --engine calls the build.")]


@app.callback(invoke_without_command=True)
def _group(context: typer.Context, as_json: options.Json = False) -> None:
    context.obj = as_json
    if context.invoked_subcommand is None:
        list_(context)


@app.command("list")
def list_(context: typer.Context, as_json: options.Json = False) -> None:
    """Show each build's dialect, version, devices and instruction sets."""
    from mtptune.cli.output import print_findings, print_json, print_line
    from mtptune.launch.builds.registry import merit, survey

    engines, broken = survey()
    findings = [*broken, *_findings(engines)]
    default = max(engines, key=merit, default=None)
    if as_json or context.obj:
        print_json(
            {
                "engines": [engine.to_json() for engine in engines],
                "default": default.name if default else None,
                "findings": [finding.to_json() for finding in findings],
            }
        )
        return
    if not engines:
        print_line("No engine was found. Get one with either of these:")
        print_line("  mtptune engines install")
        print_line("  mtptune engines add NAME /path/to/llama-server")
    for engine in engines:
        _describe(engine, " (used when --engine is not given)" if engine is default else "")
    print_findings(findings)


@app.command()
def add(
    context: typer.Context,
    name: Name,
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="llama-server, or the folder it was built in.")
    ],
    as_json: options.Json = False,
) -> None:
    """Register a build of your own. A name that exists moves to the new path."""
    from mtptune.launch.builds.registry import add_engine

    _report(add_engine(name, path), " is registered", as_json or context.obj)


@app.command()
def install(
    context: typer.Context,
    kind: Annotated[
        Literal["release", "quick", "native", "portable"] | None,
        typer.Argument(
            metavar="release|quick|native|portable",
            help="release is llama.cpp's own archive; quick compiles only the CPU library, and native all "
            "of it; portable ignores most of the CPU's instructions. By default, the first of release, quick "
            "and portable that can be had.",
        ),
    ] = None,
    build: Annotated[
        str | None, typer.Option("--build", metavar="bNNNN", help="This release instead of the newest.")
    ] = None,
    backend: Annotated[
        Literal["auto", "cuda", "rocm", "vulkan", "cpu"],
        typer.Option(
            "--backend",
            metavar="auto|cuda|rocm|vulkan|cpu",
            help="How the build uses a GPU. auto goes by the machine's cards and toolkits.",
        ),
    ] = "auto",
    as_json: options.Json = False,
) -> None:
    """Install the fastest llama.cpp that can be had quickly, or the kind that you name."""
    from mtptune.cli.output import progress
    from mtptune.cli.running import signals_interrupt
    from mtptune.core.errors import InputError
    from mtptune.launch.builds.install import install_best, install_kind

    if build and kind not in (None, "release"):
        raise InputError(f"--build names a release, not a {kind} build.", "Leave one of them out.")
    with signals_interrupt(), progress() as update:
        if kind or build:
            done = install_kind(kind or "release", update, backend, build)
        else:
            done = install_best(update, backend)
    _report(done.engine, " is installed", as_json or context.obj, done.why, done.passed_over)


@app.command()
def remove(context: typer.Context, name: Name, as_json: options.Json = False) -> None:
    """Forget a build. Its files are deleted only if mtptune installed them."""
    from mtptune.cli.output import print_json, print_line
    from mtptune.launch.builds.registry import remove_engine

    deleted = remove_engine(name)
    if as_json or context.obj:
        print_json({"name": name, "deleted": str(deleted) if deleted else None})
    else:
        print_line(
            f"Removed '{name}'" + (f" and deleted {deleted}." if deleted else "; no file was deleted.")
        )


def _findings(engines: "list[Engine]") -> "list[Finding]":
    if not engines:
        return []
    from mtptune.core.findings import merge_findings
    from mtptune.launch.builds.engine import engine_findings
    from mtptune.launch.builds.install_backend import backend_findings
    from mtptune.launch.builds.registry import INSTALLED
    from mtptune.probe.machine import probe_machine

    profile = probe_machine(measure=False)
    findings: list[Finding] = []
    for engine in engines:
        own = backend_findings(engine, profile.gpus) if engine.name in INSTALLED else []
        findings += merge_findings(own, engine_findings(engine, profile))
    return findings


def _report(
    engine: "Engine", remark: str, as_json: bool, why: str = "", passed_over: "Sequence[Finding]" = ()
) -> None:
    from mtptune.cli.output import print_findings, print_json, print_line

    findings = [*_findings([engine]), *passed_over]
    if as_json:
        reason = {"why": why} if why else {}
        print_json(engine.to_json() | reason | {"findings": [finding.to_json() for finding in findings]})
        return
    _describe(engine, remark)
    if why:
        print_line(why)
    print_findings(findings)


def _describe(engine: "Engine", remark: str) -> None:
    from mtptune.cli.output import print_line

    devices = "unknown" if engine.devices is None else ", ".join(engine.devices) or "CPU only"
    if engine.back_ends and engine.devices == ():
        devices += f" (built with {' and '.join(engine.back_ends)}, but sees no GPU)"
    isa = "unknown" if engine.caps.isa is None else " ".join(engine.caps.isa) or "baseline only"
    rows = {
        "path": str(engine.path),
        "dialect": engine.caps.dialect,
        "version": engine.version or "unknown",
        "devices": devices,
        "instructions": isa,
    }
    print_line(engine.name + remark, style="bold")
    for label, value in rows.items():
        print_line(f"  {label:<14}{value}")
    print_line("")
