"""From a command line to settings."""

from dataclasses import dataclass
from typing import Any

from mtptune.core.errors import InputError
from mtptune.flags.capabilities import Capabilities
from mtptune.flags.commands import drafter_flags
from mtptune.flags.commands.argv import Flags, Words, as_integer, joined, split_flags
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.rendering import STAGE_SETTINGS, places_weights
from mtptune.flags.commands.speculation_flags import (
    MATCH_KEY,
    Stage,
    chain_problem,
    drafts_unasked,
    implied_options,
    matching_stage,
    named_stages,
    option_flag,
)
from mtptune.flags.commands.spelling import ANY, Row, rows_for
from mtptune.flags.commands.wrappers import numactl_options
from mtptune.flags.tables.catalogue import canonical
from mtptune.flags.tables.settings import Settings


@dataclass(frozen=True)
class Parsed:
    settings: Settings  # flags that no setting holds are in `extra`
    model: str | None
    draft: str | None
    prefix: Words = ()  # a numactl or taskset prefix that the settings do not describe


def read_settings(command: Command, caps: Capabilities) -> Parsed:
    """What the command asks of this build. Flags of another dialect stay in `extra`."""
    flags = Flags(split_flags(command.args, caps))
    model, draft = flags.value("-m"), flags.value("-md")
    flags.drop("-m", "-md")
    values = read_table(flags, caps)
    values |= _read_speculation(flags, caps, has_file=draft is not None)
    prefix = _read_numa(command.prefix, values)
    if caps.family == "mainline" and places_weights(values):
        flags.take("--fit", "off")
    return Parsed(Settings.from_values(values | {"extra": joined(flags.groups)}), model, draft, prefix)


def _valid(values: dict[str, Any]) -> bool:
    try:
        return len(Settings.from_values(values).given()) == len(values)
    except InputError:
        return False


def read_table(flags: Flags, caps: Capabilities) -> dict[str, Any]:
    last_use = {canonical(group[0]): index for index, group in enumerate(flags.groups)}
    found = [(row, read) for row in rows_for(caps) if row.flags and (read := _match(row, flags))]
    values: dict[str, Any] = {}
    for row, read in sorted(found, key=lambda pair: last_use[canonical(pair[0].flags[0][0])]):
        values |= read  # of --mmap and --no-mmap, the later counts
        flags.drop(*(group[0] for group in row.flags))
    return values


def _match(row: Row, flags: Flags) -> dict[str, Any] | None:
    values = dict(row.values)
    for flag, *expected in row.flags:
        uses = flags.all(flag)
        if not uses:
            return None
        if expected == [ANY]:
            values = dict.fromkeys(values, flags.integer(flag))
        elif list(uses[-1]) != expected:
            return None
    return values if _valid(values) else None


def _read_speculation(flags: Flags, caps: Capabilities, *, has_file: bool) -> dict[str, Any]:
    stages = named_stages(flags)
    if [stage.kind for stage in stages] == ["none"]:
        flags.drop("--spec-type")
        return {"spec": "none"}
    if has_file and drafts_unasked(caps) and not any(stage.uses_model for stage in stages):
        stages.append(Stage("draft"))
    spec = "+".join("ngram" if stage.kind == "ngram-mod" else stage.kind for stage in stages)
    if not stages or chain_problem(stages, caps) or not _valid({"spec": spec}):
        return {}
    flags.drop("--spec-type", "--spec-stage", "-mtp")
    last = next((stage for stage in stages if stage.uses_model), stages[-1])
    values = {"spec": spec} | _read_lengths(last, flags, caps) | _read_match(stages, flags, caps)
    flags.groups += [("--spec-type", str(stage)) for stage in stages if stage.options]
    if last.uses_model and has_file:
        values |= drafter_flags.read_file_settings(flags, caps)
    elif last.kind == "mtp" and (place := drafter_flags.read_head_place(flags, caps)):
        values["drafter_on"] = place
    return values


def _read_lengths(stage: Stage, flags: Flags, caps: Capabilities) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, key in STAGE_SETTINGS.items():
        flag = option_flag(stage, key, caps)
        text = stage.options.get(key) or (flag and flags.value(flag))
        if text and (stage.uses_model or key == "n_max") and _valid({name: text}):
            values[name] = text
            stage.options.pop(key, None)
            flags.drop(*filter(None, [flag]))
    for key, value in implied_options(
        Stage(stage.kind, {"n_max": values.get("draft_len", "")}), caps
    ).items():
        flags.take(str(option_flag(stage, key, caps)), value)
    return values


def _read_match(stages: list[Stage], flags: Flags, caps: Capabilities) -> dict[str, Any]:
    stage = matching_stage(stages)
    if stage is None:
        return {}
    flag = option_flag(stage, MATCH_KEY, caps)
    values = {"ngram_match": stage.options.get(MATCH_KEY) or (flag and flags.value(flag))}
    if not values["ngram_match"] or not _valid(values):
        return {}
    stage.options.pop(MATCH_KEY, None)
    flags.drop(*filter(None, [flag]))
    return values


def _read_numa(prefix: Words, values: dict[str, Any]) -> Words:
    """Add what the prefix means to `values`; give it back if they cannot hold all of it."""
    options = numactl_options(prefix) or {}
    node = as_integer(options.get("cpunodebind"))
    if options == {"interleave": "all"} and values.get("numa") == "distribute":
        values["numa"] = "interleave"
    elif node is None or not _valid({"numa_node": node}):
        return prefix
    elif options == {"cpunodebind": str(node), "interleave": "all"} and values.get("numa") == "numactl":
        values |= {"numa": "interleave", "numa_node": node}
    elif options == {"cpunodebind": str(node), "membind": str(node)}:
        values["numa_node"] = node
    else:
        return prefix
    return ()
