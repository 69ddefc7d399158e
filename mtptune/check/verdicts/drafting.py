"""Reviewing speculation, whose flags only make sense together."""

import re

from mtptune.check.verdicts.case import Case, Item, shown
from mtptune.check.verdicts.file_name import read_name
from mtptune.flags.commands import drafter_flags
from mtptune.flags.commands.argv import Flags, Words, as_integer
from mtptune.flags.commands.roles import DRAFT_FILE_FLAGS
from mtptune.flags.commands.speculation_flags import (
    Stage,
    can_write,
    chain_problem,
    drafts_unasked,
    is_option_flag,
    named_stages,
    option_of,
    write_stages,
)
from mtptune.flags.rules.inert import mtp_obstacle
from mtptune.flags.tables.catalogue import canonical
from mtptune.model.drafter import drafter_problem
from mtptune.model.info import SPECIAL_DRAFTERS

_KIND_FLAGS = ("--spec-type", "--spec-stage", "-mtp")
_DRAFTERS = {"mtp": "the MTP head", "draft": "the draft model"}
_LONG_DRAFT = 8
_USUAL_LENGTH = 16  # the default in all but recent mainline


def translate_speculation(case: Case) -> list[Stage]:
    """Gather the stages from flags of any dialect, and write them as this build does."""
    kinds = case.named(*_KIND_FLAGS)
    if any(item.verdict == "unknown" for item in kinds):
        return []
    stages = [s for s in named_stages(Flags(item.now[0] for item in kinds)) if s.kind != "none"]
    carriers = [item for item in kinds if item.value != "none"]
    if "-md" in case.flags and not any(stage.uses_model for stage in stages) and len(carriers) == len(kinds):
        stages.append(_stage_for_file(case))
        _name_the_kind(case, stages[-1])
    for item in kinds:
        if carriers and item not in carriers:
            item.rewrite("inert", "another flag turns speculation on")
    if case.ik:
        stages.sort(key=lambda stage: stage.uses_model)  # mainline tries n-grams first, in any order given
    if problem := _problem(stages, case):
        for item in carriers:
            item.rewrite("rejected", f"this build cannot run it: {problem}")
        stages = []
    options = _take_options(case, stages)
    if case.ik:
        _order_lengths(case, stages)
    if stages:
        _write(case, stages, carriers, options)
    return stages


def _problem(stages: list[Stage], case: Case) -> str | None:
    has_file = any(flag in case.flags for flag in ("-md", "-hfd", "-hf", "--draft-params"))
    if not has_file and any(stage.needs_file for stage in stages):
        return "no draft model is named with -md"
    for stage in stages:
        for key, value in stage.options.items():
            if key != "suffix_corpus" and not _is_number(value, whole=key != "p_min"):
                return f"{key} needs a number, as in {key}=3"
    return chain_problem(stages, case.caps)


def _is_number(text: str, *, whole: bool) -> bool:
    pattern = r"[0-9]{1,9}" if whole else r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+)(e-?[0-9]{1,2})?"
    return re.fullmatch(pattern, text) is not None


def _stage_for_file(case: Case) -> Stage:
    if case.draft:
        return Stage("mtp" if case.draft.is_mtp_drafter else SPECIAL_DRAFTERS.get(case.draft.arch, "draft"))
    return Stage("mtp" if read_name(case.flags.value("-md")).mtp_drafter else "draft")


def _name_the_kind(case: Case, stage: Stage) -> None:
    """A draft file without a kind drafts in some builds, and is silently wasted in others."""
    # Recent mainline recognises a file with an MTP block or a DFlash file, but not a Gemma assistant.
    recognised = (
        case.caps.dialect == "mainline" and case.draft and (case.draft.mtp_layers or stage.kind == "dflash")
    )
    if recognised or (stage.kind == "draft" and drafts_unasked(case.caps)):
        return
    effect = "ignores the file" if case.ik else "loads the file and never drafts with it"
    message = f"A draft model is named without a --spec-type that uses it, so this build {effect}."
    case.report("drafter-unused", "warning", message, "The corrected command names the type.")
    for item in case.named("-md"):
        item.judge("inert", f"without a --spec-type this build {effect}; the corrected command adds one")


def _take_options(case: Case, stages: list[Stage]) -> dict[Item, list[tuple[Stage, str]]]:
    options = {}
    for item in case.items:
        if not (item.now and is_option_flag(item.name)):
            continue
        is_text = item.name == "--suffix-corpus" or item.value in case.unresolved
        targets = option_of(item.name, stages)
        if item.name in ("--draft-max", "--draft-min") and case.caps.family == "mainline":
            targets = targets[-1:]
        if not targets and case.caps.has(item.now[0][0]):
            if "--spec-default" not in case.flags:
                item.judge("inert", "no stage of speculation in this command reads it", [])
        elif not targets:
            item.rewrite("rejected", "this build does not take it, and no stage of speculation would use it")
        elif not is_text and not _is_number(item.value, whole=item.name != "--draft-p-min"):
            item.rewrite("rejected", "it needs a number")
        elif item.value == "0" and any(key not in ("n_min", "p_min") for _, key in targets):
            item.rewrite("rejected", "it must be at least 1")
        else:
            options[item] = targets
            for stage, key in targets:
                stage.options[key] = item.value
    return options


def _order_lengths(case: Case, stages: list[Stage]) -> None:
    for stage in stages:
        shortest, longest = (as_integer(stage.options.get(key)) for key in ("n_min", "n_max"))
        if shortest and shortest > (_USUAL_LENGTH if longest is None else longest):
            stage.options["n_max" if longest is None else "n_min"] = str(
                shortest if longest is None else longest
            )
            message = (
                f"ik will not start when the shortest {stage.kind} draft, {shortest}, exceeds the longest."
            )
            case.report("draft-lengths-reversed", "error", message, "The corrected command makes them equal.")


def _write(
    case: Case, stages: list[Stage], carriers: list[Item], options: dict[Item, list[tuple[Stage, str]]]
) -> None:
    caps = case.caps
    groups = write_stages(stages, caps)
    for item, targets in options.items():
        own = [
            group for group in groups if set(map(_key, option_of(group[0], stages))) & set(map(_key, targets))
        ]
        if caps.has(item.now[0][0]):
            groups = [group for group in groups if canonical(group[0]) != item.name]
        elif any(can_write(stage, key, stages, caps) for stage, key in targets):
            item.rewrite("renamed", f"this build rejects {item.typed[0]}: write {shown(*(own or groups))}")
        else:
            item.rewrite("rejected", f"this build has no such option for {targets[0][0].kind}")
    lost = [key for stage in stages for key in stage.options if not can_write(stage, key, stages, caps)]
    for item in carriers:
        if not _accepted(item.now[0], case):
            without = f", without {', '.join(lost)}" if lost else ""
            why = f"this build writes it as {shown(*groups)}{without}" if groups else "-md alone drafts here"
            item.rewrite("renamed", why)
        else:
            item.why = f"drafts with {', then '.join(_DRAFTERS.get(s.kind, s.kind) for s in stages)}"
        item.now = []
    if carriers:
        carriers[0].now = groups
    elif groups:
        case.items.append(Item((), groups))


def _key(target: tuple[Stage, str]) -> tuple[str, str]:
    return target[0].kind, target[1]


def _accepted(group: Words, case: Case) -> bool:
    """Whether the build reads this one --spec-type, --spec-stage or -mtp as it stands."""
    if not case.caps.has(group[0]) or len(group) == 1:
        return case.caps.has(group[0])
    stages = named_stages(Flags([group]))
    if case.caps.dialect == "ik" or canonical(group[0]) == "--spec-stage":
        known = all(can_write(stage, key, stages * 2, case.caps) for stage in stages for key in stage.options)
        return known and group[1].partition(":")[0] == stages[0].kind
    return ("--spec-type", group[1]) in write_stages(stages, case.caps)


def translate_drafter(case: Case, stages: list[Stage]) -> None:
    """The drafter's threads and place, where this build wants other flags for them."""
    caps, flags = case.caps, case.flags
    if case.ik and "-md" in flags and "--draft-params" not in flags and (threads := flags.integer("-td")):
        groups = drafter_flags.write_threads(threads, caps)
        for item in case.named("-td", "-tbd"):
            why = f"ik's server parses it and never reads it: write --draft-params '{groups[0][1]}'"
            item.rewrite("inert" if caps.has(item.now[0][0]) else "renamed", why)
        case.add(*groups)
    if not caps.has("--cpu-mtp") and any(stage.kind == "mtp" for stage in stages):
        for item in case.named("--cpu-mtp"):
            try:
                groups = drafter_flags.write_head_place("cpu", caps, case.model)
                item.rewrite(
                    "renamed", f"this build lacks it; {shown(*groups)} keeps the head in RAM", *groups
                )
            except drafter_flags.Inexpressible as why:
                item.rewrite("rejected", f"this build lacks it, and no override can stand in, as {why}")


def judge_speculation(case: Case, stages: list[Stage]) -> None:
    flags = case.flags
    if any(item.verdict == "unknown" for item in case.named(*_KIND_FLAGS)) or "--spec-default" in flags:
        return
    if problem := _cannot_draft(case, stages):
        _drop_model_stage(case, stages, problem)
    if not stages:
        for item in case.with_role("drafting"):
            if item.value == "none":
                item.judge("default", "speculation is off unless it is asked for")
            item.judge("inert", "nothing in this command drafts", [])
        return
    if "-md" not in flags and "-hfd" not in flags:
        why = "it applies to a separate draft file, and there is none"
        case.inert(why, *DRAFT_FILE_FLAGS, *(("-ctkd", "-ctvd") if case.ik else ()))
    if case.ik:
        _judge_ik(case, stages)
    else:
        _judge_mainline(case)
    _advise(case, stages)


def _cannot_draft(case: Case, stages: list[Stage]) -> str | None:
    kinds = [stage.kind for stage in stages]
    if case.model is None or ("-md" in case.flags and case.draft is None):
        return None
    if "mtp" in kinds:
        return mtp_obstacle(case.model, case.draft, case.caps)
    return drafter_problem(case.model, case.draft) if case.draft and "draft" in kinds else None


def _drop_model_stage(case: Case, stages: list[Stage], problem: str) -> None:
    """`hazards` has the finding; here the command is made to start."""
    stages[:] = [stage for stage in stages if not stage.uses_model]
    for item in case.named(*_KIND_FLAGS, "-md"):
        item.why = ""
        rest = write_stages(stages, case.caps) if stages and item.name != "--model-draft" else []
        item.judge("harmful", f"it cannot draft, as {problem}", rest)
        item.correction = rest
    for item in case.with_role("drafting"):
        if is_option_flag(item.name):
            item.judge("inert", "the drafter that it is for cannot run", [])


def _judge_ik(case: Case, stages: list[Stage]) -> None:
    case.inert("ik's server parses it and never reads it", "-td", "-tbd")
    if case.flags.integer("-c"):
        case.inert("the drafter's context follows -c when that is given", "-cd")
    if len(stages) > 1:
        case.inert("the tuner is off for a chain of two stages", "--spec-autotune")
    elif case.caps.dialect == "ik" and "n_max" in stages[0].options and stages[0].kind in ("mtp", "draft"):
        why = "n_max in the stage overrides the tuner's draft length; keep one of the two"
        case.inert(why, "--spec-autotune", sure=stages[0].kind == "mtp")


def _judge_mainline(case: Case) -> None:
    masks = ("-Cd", "-Crd", "-Cbd", "--cpu-strict-draft", "--cpu-strict-batch-draft", "--poll-draft")
    case.inert("the server attaches no thread pool to the drafter", *masks)
    for item in case.named("--spec-synth-len", "--spec-synth-rates"):
        item.judge("harmful", "it forces drafts to be accepted, for timing only: the text is garbage", [])
        case.report(
            "forced-acceptance", "error", f"{item.typed[0]} makes the model write garbage.", "Remove it."
        )


def _advise(case: Case, stages: list[Stage]) -> None:
    stage = stages[-1] if case.ik else next((s for s in stages if s.uses_model), stages[-1])
    length = as_integer(stage.options.get("n_max"))
    if length is None and case.caps.dialect != "mainline" and "--spec-autotune" not in case.flags:
        length = _USUAL_LENGTH
    if stage.kind in ("mtp", "draft") and length and length > _LONG_DRAFT:
        default = "" if "n_max" in stage.options else ", this build's default,"
        message = f"Drafts of up to {length} tokens{default} pay only if nearly all of them are accepted."
        case.report("speculation-may-slow", "warning", message, "Start from 2 to 4.")
    if case.flags.value("-tb") not in (None, case.flags.value("-t")):
        message = "Drafts are verified in batches, so -tb, not -t, sets most of the decode speed."
        case.report("batch-threads-verify", "note", message)
    case.report(
        "speculation-unmeasured",
        "note",
        "Only a run shows whether drafts are accepted, and whether this length beats a shorter one or none.",
        "`mtptune check --run` counts the accepted drafts, and `mtptune sweep` finds the best length.",
    )
