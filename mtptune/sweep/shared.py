"""Results that travel in a profile: adding a sweep to one, and starting a sweep from one."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mtptune.core.errors import InputError
from mtptune.core.findings import Finding
from mtptune.flags.settings import CHANGES_OUTPUT, Settings
from mtptune.model.info import ModelInfo
from mtptune.probe.match import SIMILAR, differences, distance
from mtptune.probe.profile import Node, Profile, SharedModel, SharedResult
from mtptune.probe.profiles import read_profile, save_profile
from mtptune.sweep.header import Header
from mtptune.sweep.profile_edit import append_result, editing
from mtptune.sweep.result import Result
from mtptune.sweep.run import Run
from mtptune.sweep.winner import engine_record, finished

MAX_SEEDS = 3

_SWEEPS = ("search", "grid", "drafter")
_THREADS = ("threads", "batch_threads", "drafter_threads")
_LAYER_COUNTS = {"gpu_layers", "cpu_moe"}
_NEED_A_GPU = {*_LAYER_COUNTS, "drafter_on", "kv_offload"}
_FIGURES = {"gain", "gain_low", "gain_high", "decode_tps", "prefill_tps"}


@dataclass(frozen=True)
class Sharing:
    result: SharedResult
    created: bool  # the file is new
    added: bool  # False when the file held this result already
    findings: list[Finding]


def share(run: Run, path: Path) -> Sharing:
    """Add the run's winner to the profile at `path`, or start one from the run's machine."""
    result = finished(run)
    if run.header is None:
        raise InputError(
            f"The run in {run.folder} no longer says which machine it measured. {' '.join(run.damage)}",
            "Restore run.json from a copy, or sweep again.",
        )
    entry = _entry(run, run.header, result)
    findings = _left_out(result, entry)
    with editing():
        if not path.exists() or (path.is_file() and path.stat().st_size == 0):
            own = {"name": None, "description": None, "findings": [], "results": [entry]}
            save_profile(run.header.profile.model_copy(update=own), path.resolve())
            return Sharing(entry, True, True, findings)
        profile = read_profile(path)
        if changes := differences(profile, run.header.profile):
            raise InputError(
                f"{path} describes another machine than the run's ({'; '.join(changes)}).",
                "Give each machine its own file: choose another with -o.",
            )
        added = entry not in profile.results
        if added:
            append_result(path, entry)
    return Sharing(entry, False, added, findings)


def _entry(run: Run, header: Header, result: Result) -> SharedResult:
    best = result.best
    if result.kind not in _SWEEPS:
        raise InputError(
            f"{run.folder} holds a run of `mtptune {result.kind}`, and only a sweep can be shared.",
            "Run `mtptune sweep MODEL -o DIR`, and share that folder.",
        )
    gained = best.verdict == "faster" and best.gain_low is not None
    held = best.config == result.baseline.config and any(
        rival.gain_low is not None for rival in result.comparisons
    )
    if not gained and not held:
        raise InputError(
            f"The sweep in {run.folder} ended without a confirmed comparison, so there is nothing to share.",
            "Sweep again with a larger --budget.",
        )
    model = next((each for each in header.models if each.get("role", "model") == "model"), {})
    engine = engine_record(header, best)
    values = {
        "model": {key: model.get(key) for key in SharedModel.model_fields},
        "engine": {"dialect": engine.get("dialect"), "version": engine.get("version")},
        "settings": Settings.from_values(best.settings).replace(extra=()).given(),
        "objective": result.objective.value,
        "baseline_decode_tps": _rounded(result.baseline.decode_tps),
    }
    try:
        return SharedResult.model_validate(values | {key: _rounded(getattr(best, key)) for key in _FIGURES})
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"The run in {run.folder} is damaged ({where}: {error.errors()[0]['msg']}).",
            "Restore it from a copy, or sweep again.",
        ) from error


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")


def _left_out(result: Result, entry: SharedResult) -> list[Finding]:
    findings = []
    if raw := [*result.best.env, *Settings.from_values(result.best.settings).extra]:
        message = (
            f"A profile holds only named settings, so the entry lacks part of the measured command: "
            f"{' '.join(raw)}. Others may not see the same speed."
        )
        findings.append(Finding("share-omits-flags", "warning", message))
    if result.best.config == result.baseline.config:
        message = "Nothing beat the baseline, so the entry records the baseline with a gain of 1."
        findings.append(Finding("share-no-gain", "note", message))
    if "draft" in str(entry.settings.get("spec")).split("+"):
        message = "The entry says that a draft model was used, but not which."
        findings.append(
            Finding("share-omits-drafter", "note", message, "Name it in the profile's description.")
        )
    return findings


def seeds(shared: Profile, here: Profile, model: ModelInfo) -> tuple[list[Settings], list[Finding]]:
    """Settings worth trying first, the likeliest first. Each is meant to be laid over the proposal."""
    findings = []
    found: list[Settings] = []
    related = [result for result in shared.results if _kinship(result, model) is not None]
    for result in sorted(related, key=lambda result: (_kinship(result, model), -(result.gain_low or 0))):
        try:
            settings = _fitted(result, shared, here, model)
        except InputError as error:
            message = f"Result {shared.results.index(result) + 1} of the profile is not tried: {error.cause}"
            findings.append(Finding("shared-result-invalid", "warning", message, error.fix))
            continue
        if settings.given() and settings not in found:
            found.append(settings)
    if not found:
        findings.append(Finding("shared-nothing-applies", "note", _why_none(shared, related, model)))
    elif (gap := distance(shared, here)) > SIMILAR:
        message = (
            f"The profile's machine is not like this one (distance {gap:.1f}; similar is up to {SIMILAR:g}), "
            "so only its likeliest result is tried."
        )
        return found[:1], [*findings, Finding("shared-machine-differs", "warning", message)]
    return found[:MAX_SEEDS], findings


def _why_none(shared: Profile, related: list[SharedResult], model: ModelInfo) -> str:
    if not shared.results:
        return "The profile holds no results, so the sweep starts from its own proposal."
    if not related:
        return f"None of the profile's results is for this model or its architecture ({model.arch})."
    return "The profile's results for this architecture hold no setting that can be tried here."


def _kinship(result: SharedResult, model: ModelInfo) -> float | None:
    """-1 for this very model; for another of its architecture, how far apart the sizes are."""
    if result.model.fingerprint == model.fingerprint:
        return -1
    if result.model.arch != model.arch:
        return None
    return abs(math.log(result.model.size_bytes / model.size_bytes)) if result.model.size_bytes else math.inf


def _fitted(result: SharedResult, shared: Profile, here: Profile, model: ModelInfo) -> Settings:
    dropped = set(CHANGES_OUTPUT)
    if not here.gpus or not shared.gpus:
        dropped |= _NEED_A_GPU
    elif result.model.fingerprint != model.fingerprint or _vram_mib(here) < 0.98 * _vram_mib(shared):
        dropped |= _LAYER_COUNTS  # they say what fitted there; the proposal knows what fits here
    nodes = _usable_nodes(here)
    if len(nodes) < 2:
        dropped |= {"numa", "numa_node"}
    values = Settings.from_values({k: v for k, v in result.settings.items() if k not in dropped}).given()
    their_node = next((node for node in shared.numa if node.id == result.settings.get("numa_node")), None)
    our_node = None
    if "numa_node" in values:
        our_node = next((node for node in nodes if node.id == values["numa_node"]), nodes[0])
        values["numa_node"] = our_node.id
    return Settings.from_values(values | _threads(values, _room(shared, their_node), _room(here, our_node)))


def _vram_mib(profile: Profile) -> int:
    return sum(gpu.vram_mib or 0 for gpu in profile.gpus)


def _usable_nodes(profile: Profile) -> list[Node]:
    allowed = profile.cpu.allowed_nodes
    return [
        node
        for node in profile.numa
        if _usable_cpus(profile, node) and node.memory_gib != 0 and (allowed is None or node.id in allowed)
    ]


def _usable_cpus(profile: Profile, node: Node) -> int:
    allowed = profile.cpu.allowed_cpus
    return len(node.cpus if allowed is None else set(node.cpus) & set(allowed))


Room = tuple[int | None, int | None]  # cores and hardware threads


def _room(profile: Profile, node: Node | None) -> Room:
    cpu = profile.cpu
    cores = [cpu.usable_performance_cores or cpu.usable_cores]
    threads = [cpu.usable_threads or cpu.usable_cores]
    if node:
        cores += [node.cores, _usable_cpus(profile, node)]
        threads.append(_usable_cpus(profile, node))
    return min(filter(None, cores), default=None), min(filter(None, threads), default=None)


def _threads(values: dict[str, Any], theirs: Room, ours: Room) -> dict[str, int]:
    """The same share of the cores, and never more threads than can run at once."""
    scale = ours[0] / theirs[0] if ours[0] and theirs[0] else 1
    counts = {name: max(1, round(values[name] * scale)) for name in _THREADS if name in values}
    return {name: min(count, ours[1] or count) for name, count in counts.items()}
