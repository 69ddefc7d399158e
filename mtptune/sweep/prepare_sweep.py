"""From the options of `mtptune sweep` to a job."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mtptune.core.errors import InputError
from mtptune.core.findings import Finding
from mtptune.flags.catalogue import canonical
from mtptune.flags.command import Command
from mtptune.flags.dialect import read_settings, split_flags, without_address
from mtptune.flags.roles import is_about_speed
from mtptune.flags.settings import CHANGES_OUTPUT, Settings
from mtptune.flags.words import joined
from mtptune.launch.engine import Engine
from mtptune.launch.registry import find_engine
from mtptune.model.drafter import check_drafter
from mtptune.model.reader import read_model
from mtptune.probe.machine import current_profile
from mtptune.probe.profile import Profile
from mtptune.probe.profiles import load_profile
from mtptune.sweep import placement
from mtptune.sweep.grid import Grid
from mtptune.sweep.grid_file import read_grid
from mtptune.sweep.job import Job
from mtptune.sweep.plan import Strategy
from mtptune.sweep.prepare import Subject, make_job, reused_prompts
from mtptune.sweep.prompts.builtin import WORKLOADS
from mtptune.sweep.request import Request
from mtptune.sweep.result import Kind
from mtptune.sweep.sample import BASELINE
from mtptune.sweep.search import Search
from mtptune.sweep.session import Limits
from mtptune.sweep.shared import seeds
from mtptune.sweep.space import Space
from mtptune.sweep.typed import Typed, read_typed


@dataclass(frozen=True)
class SweepOptions:
    model: Path | None
    draft: Path | None = None
    engines: Sequence[str] = ()
    fixed: Settings = field(default_factory=Settings)
    baseline: str | None = None
    shell: str | None = None
    grid: Path | None = None
    shared: str | None = None
    crowds: Sequence[int] = ()
    compare_drafter: bool = False

    @property
    def kind(self) -> Kind:
        return "grid" if self.grid else "drafter" if self.compare_drafter else "search"


def prepare_sweep(options: SweepOptions, request: Request) -> Job:
    _check_combination(options)
    grid = _grid(options)
    model = read_model(options.model) if options.model else None
    typed = _baseline(options)
    model = model or (typed.model if typed else None)
    if model is None:
        raise InputError("There is no model to tune.", "Give a GGUF file, or a command with --baseline.")
    if typed and typed.model.fingerprint != model.fingerprint:
        raise InputError(
            f"The baseline runs {typed.model.path}, not {model.path}.", "Use one model for both."
        )
    draft = read_model(options.draft) if options.draft else typed.draft if typed else None
    if draft:
        check_drafter(model, draft)
    usual = placement.WORKLOADS if options.compare_drafter else WORKLOADS
    workloads = request.workloads(split=not options.compare_drafter, usual=usual)
    shared = load_profile(options.shared) if options.shared else None
    engines = _engines(options.engines, typed)
    here = current_profile()
    starts, findings = seeds(shared, here, model) if shared else ([], [])
    fixed = _inherited(typed).replace(**options.fixed.given()) if typed else options.fixed
    fixed = fixed.replace(extra=without_address(Command("", fixed.extra)).args)

    def space(profile: Profile) -> Space:
        pinning = read_settings(typed.command, typed.engine.caps).prefix if typed else ()
        baseline = typed.config(BASELINE, "your baseline") if typed else None
        env = typed.command.env if typed else {}
        return Space(model, draft, _capped(profile, request.limits), engines, fixed, baseline, env, pinning)

    def strategy(profile: Profile) -> Strategy:
        if options.compare_drafter:
            return placement.DrafterPlacement(space(profile))
        if grid:
            return Grid(space(profile), grid, options.crowds)
        return Search(space(profile), request.objective, starts, options.crowds)

    first = space(here)
    request.check_room(first.context_tokens)
    _check_runnable(first)
    strategy(here).plan()
    asked = {
        "set": fixed.given(),
        "baseline": str(typed.command) if typed else None,
        "grid": grid,
        "shared": [settings.given() for settings in starts],
        "concurrency": list(options.crowds),
    }
    all_engines = [*engines, *([typed.engine] if typed else [])]
    subject = Subject(all_engines, [model], [draft], first.plain(engines[0]), [typed] if typed else [])
    findings += [] if options.compare_drafter else reused_prompts(workloads)
    findings += _smaller_context(first, typed)
    return make_job(options.kind, request, asked, subject, here, workloads, strategy, findings)


def _check_combination(options: SweepOptions) -> None:
    given = {
        "--grid": options.grid,
        "--profile": options.shared,
        "--baseline": options.baseline,
        "--concurrency": options.crowds,
        "a second --engine": options.engines[1:],
    }
    clashes = [
        ("--compare-drafter", name) for name, value in given.items() if value and options.compare_drafter
    ]
    clashes += [("--grid", "--profile")] if options.grid and options.shared else []
    if clashes:
        raise InputError(
            f"{clashes[0][0]} cannot be combined with {clashes[0][1]}.", "Leave one of them out."
        )


def _grid(options: SweepOptions) -> dict[str, list[Any]] | None:
    grid = read_grid(options.grid) if options.grid else None
    if twice := sorted(set(grid or ()) & set(options.fixed.given())):
        raise InputError(f"{twice[0]} is both in the grid and fixed by --set.", "Keep one of them.")
    return grid


def _baseline(options: SweepOptions) -> Typed | None:
    if options.baseline is None:
        return None
    spare = next(iter(options.engines), None)
    return read_typed(options.baseline, options.shell, spare=spare, model_path=options.model)


def _engines(specs: Sequence[str], typed: Typed | None) -> list[Engine]:
    found = [find_engine(spec) for spec in specs] or [typed.engine if typed else find_engine(None)]
    engines: dict[str, Engine] = {}
    for engine in {engine.path: engine for engine in found}.values():
        # Builds given by path are all called llama-server, and samples tell them apart by name.
        name = engine.name if engine.name not in engines else f"{engine.name}-{len(engines) + 1}"
        engines[name] = replace(engine, name=name)
    return list(engines.values())


def _inherited(typed: Typed) -> Settings:
    """What a rival must share with the baseline, so that it does the same job."""
    settings = typed.config(BASELINE, "").settings
    values = {name: value for name, value in settings.given().items() if name in CHANGES_OUTPUT}
    groups = split_flags(settings.extra, typed.engine.caps)
    extra = joined(g for g in groups if not is_about_speed(g[0]) or canonical(g[0]) == "--rpc")
    return Settings.from_values({"ctx": typed.model.context_length} | values | {"extra": extra})


def _smaller_context(space: Space, typed: Typed | None) -> list[Finding]:
    theirs = _inherited(typed).ctx if typed else None
    if not theirs or not space.fixed.ctx or space.fixed.ctx >= theirs:
        return []
    message = f"The baseline has a context of {theirs:,} tokens and its rivals have {space.fixed.ctx:,}."
    return [Finding("contexts-differ", "note", message)]


def _check_runnable(space: Space) -> None:
    for engine in space.engines:
        if obstacle := space.config(engine, space.plain(engine)).obstacle:
            raise InputError(
                f"{engine.name} cannot run this. {obstacle}", "Change --set, or use another --engine."
            )


def _capped(profile: Profile, limits: Limits) -> Profile:
    """The machine as the proposal should see it under --max-vram and --max-ram."""
    total_mib = sum(gpu.vram_mib or 0 for gpu in profile.gpus)
    share = min(1, limits.vram_mib / total_mib) if limits.vram_mib and total_mib else 1
    gpus = []
    for gpu in profile.gpus:
        cap_mib = int((gpu.vram_mib or 0) * share)
        smaller = {"vram_mib": cap_mib, "free_mib": min(cap_mib, gpu.free_mib or cap_mib)}
        gpus.append(gpu.model_copy(update=smaller) if share < 1 else gpu)
    memory = profile.memory
    if limits.ram_mib:
        cap_gib = limits.ram_mib / 1024
        memory = memory.model_copy(update={"limit_gib": min(cap_gib, memory.limit_gib or cap_gib)})
    return profile.model_copy(update={"gpus": gpus, "memory": memory})
