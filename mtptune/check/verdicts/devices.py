"""Reviewing the flags that place weights on devices."""

import re

from mtptune.check.verdicts.case import Case, Item
from mtptune.core.text import MIB
from mtptune.flags.commands.roles import FIT_FLAGS, GRAPH_SPLIT_FLAGS
from mtptune.flags.predict.overrides import USUAL_LAYERS, Outcome, Rule, apply_rules, read_rules, tensor_sizes
from mtptune.flags.setup import offload_gpus, size_text
from mtptune.probe.cpulist import format_list

_LARGE_UBATCH = 2048
_DRAFTER_PLACE = ("-ngld", "-devd", "-otd", "-cmoed", "-ncmoed", "--cpu-mtp")


def judge_devices(case: Case) -> None:
    _judge_split_mode(case)
    _judge_overrides(case)
    if case.no_gpu:
        _judge_without_gpu(case, case.no_gpu)
    _judge_fit(case)
    _advise_on_vram(case)
    _explain_layers(case)


def _rules(case: Case) -> list[tuple[Item, Rule]]:
    items = [item for item in case.named("-ot") if item.verdict != "unknown"]
    return [(item, rule) for item in items for rule in read_rules(item.value)]


def _gpu_count(case: Case) -> int | None:
    """Of the machine; of the command itself, where it may be meant for another."""
    if "--rpc" in case.flags:
        return None
    if case.no_gpu and not case.doubts_no_gpu:
        return 0
    listed = case.flags.value("-dev") or case.command.env.get("CUDA_VISIBLE_DEVICES")
    present = None if case.elsewhere else len(offload_gpus(case.profile, case.caps)) or None
    return min(filter(None, (len(listed.split(",")) if listed else None, present)), default=None)


def _judge_split_mode(case: Case) -> None:
    mode, count = case.flags.value("-sm"), _gpu_count(case)
    graph = case.ik and mode in ("graph", "attn")
    if graph and (case.no_gpu or count == 1):
        why = f"{case.no_gpu or 'there is one GPU'}, and ik refuses to load most models with fewer than two"
        sure = not (case.no_gpu and case.doubts_no_gpu)
        for item in case.named("-sm"):
            item.judge("harmful", f"it has nothing to act on: {why}", [] if sure else None)
        case.report("graph-split-needs-two-gpus", "error", f"-sm {mode} cannot work: {why}.", "Remove it.")
        case.inert(f"it only tunes -sm {mode}, which needs two GPUs", *GRAPH_SPLIT_FLAGS, sure=sure)
    elif not graph:
        case.inert("it acts only with -sm graph, although the log echoes its value", *GRAPH_SPLIT_FLAGS)
    if count == 1:
        case.inert("there is one GPU", "-ts", "-mg", "-sm")
    if mode == "tensor" and case.settings.flash_attn is False:
        for item in case.named("-fa"):
            item.judge("harmful", "-sm tensor needs flash attention", [("-fa", "on")])
        case.report("tensor-split-needs-flash-attn", "error", "-sm tensor fails with -fa off.", "Use -fa on.")


def _judge_without_gpu(case: Case, reason: str) -> None:
    for item in [*case.with_role("gpu"), *case.named(*_DRAFTER_PLACE)]:
        if item.name == "--device" and item.value == "none":
            item.judge("active", "keeps all work on the CPU, even large batches")
        elif not item.undecided and item.name == "--override-tensor" and not case.doubts_no_gpu:
            item.correction = []
        elif _names_a_gpu(item) and not case.doubts_no_gpu:
            item.judge("rejected", f"it names a GPU, and {reason}", [])
        elif not (item.name == "--fit" and not case.ik):  # mainline may also fit the context to RAM
            item.judge("inert", f"{reason}, so it has nothing to act on", None if case.doubts_no_gpu else [])
    if case.doubts_no_gpu and any(item.verdict == "inert" for item in case.with_role("gpu")):
        message = "The GPU flags do nothing here. They are kept, as the command may be for another machine."
        case.report("no-gpu", "note", message, "Give that machine's --profile to review them for it.")


def _names_a_gpu(item: Item) -> bool:
    if item.name in ("--override-tensor", "--override-tensor-draft"):
        return any(not rule.buffer.startswith("CPU") for rule in read_rules(item.value))
    return item.name in ("--device", "--device-draft") and item.value != "none"


def _judge_fit(case: Case) -> None:
    flags = case.flags
    placing = [flag for flag in ("-ot", "-cmoe", "-ncmoe") if flag in flags]
    fits = "--fit" in flags if case.ik else flags.value("--fit") not in ("off", "0", "false")
    if not fits:
        case.inert("it only tunes --fit, which is off", *FIT_FLAGS)
    elif case.no_gpu:
        return
    elif case.ik and placing:
        for item in case.named("--fit"):
            item.judge("harmful", f"ik refuses to load with both --fit and {placing[0]}", [])
        case.report(
            "fit-conflict", "error", f"ik cannot combine --fit with {placing[0]}.", "Keep one of them."
        )
    elif case.ik:
        case.inert("--fit overrides it", "-ngl")
    elif case.caps.has("--fit") and "-c" not in flags:
        message = (
            "With no -c, mainline fits the context to the VRAM that is free, so two launches can differ."
        )
        case.report(
            "refitted-at-launch", "note", message, "Give -c, and --fit off once the placement suits you."
        )


def _judge_overrides(case: Case) -> None:
    rules = _rules(case)
    if not rules:
        return
    outcome = apply_rules((rule for _, rule in rules), tensor_sizes(case.model))
    if case.ik and "-no-fmoe" not in case.flags:
        _judge_fused_pairs(case, rules, outcome)
    for item in case.named("-ot"):
        own = [rule for owner, rule in rules if owner is item]
        if idle := [why for rule in own if (why := _idle_reason(rule, outcome, case))]:
            message = f"An override does nothing, and the engine does not say so: {'; '.join(idle)}."
            case.report("override-matches-nothing", "warning", message, "Correct it, or put it earlier.")
            if len(idle) == len(own):
                item.judge("inert", "; ".join(idle), [] if case.model else None)
        if item.verdict is None and own:
            item.why = "; ".join(
                _describe(rule, outcome, last=rule is rules[-1][1] and len(rules) > 1) for rule in own
            )
    if case.model and (totals := outcome.bytes_by_buffer()):
        placed = ", ".join(f"{size_text(size / MIB)} on {buffer}" for buffer, size in totals.most_common())
        case.report("override-sizes", "note", f"The overrides put {placed}.")


def _idle_reason(rule: Rule, outcome: Outcome, case: Case) -> str | None:
    if rule.regex is None or outcome.tensors_of(rule):
        return None
    if outcome.matches(rule):
        return f"an earlier rule already takes all that {rule.pattern} matches, and the first match wins"
    return f"{rule.pattern} matches no tensor of this model" if case.model else None


def _describe(rule: Rule, outcome: Outcome, *, last: bool) -> str:
    names = outcome.tensors_of(rule)
    if rule.regex is None:
        return "the pattern is too intricate to try here"
    size = sum(outcome.sizes[name] for name in names)
    layers = {int(match[1]) for name in names if (match := re.match(r"blk\.([0-9]{1,6})\.", name))}
    what = f"{len(names)} tensors ({size_text(size / MIB)})" if size else "the tensors that it matches"
    # Unescaped dots and empty alternatives show here, if they do harm, as layers that were not meant.
    where = f" in layers {format_list(layers)}" if layers and (size or len(layers) < USUAL_LAYERS) else ""
    text = f"puts {what}{where} on {rule.buffer}"
    if last and len(outcome.matches(rule)) > len(names):
        return f"puts the remaining matches on {rule.buffer}; the first match wins, so it is rightly last"
    if rule.has_empty_alternative:
        bare = re.sub(r"\|(?=[|)])|(?<=\()\|", "", rule.pattern)
        same = outcome.matches(Rule(bare, rule.buffer)) == outcome.matches(rule)
        return f"{text}; its empty alternative {'is harmless' if same else 'widens the match'}"
    return text


def _judge_fused_pairs(case: Case, rules: list[tuple[Item, Rule]], outcome: Outcome) -> None:
    pairs = outcome.split_pairs(rest_on_host="-cmoe" in case.flags or case.flags.value("-ngl") == "0")
    if not pairs:
        return
    everywhere = not case.model and len(pairs) > 20
    layers = "most layers" if everywhere else f"layer{'s' * (len(pairs) > 1)} {', '.join(map(str, pairs))}"
    numbers = r"\d+" if everywhere else "|".join(map(str, pairs))
    remedy = ("-ot", rf"blk\.({numbers})\.ffn_(up|gate)_exps=CPU")
    if everywhere:  # spare the layers that are whole
        whole = [n for n in range(max(pairs)) if n not in pairs]
        remedy = (
            ("-ot", rf"blk\.(?!({'|'.join(map(str, whole))})\.)\d+\.ffn_(up|gate)_exps=CPU")
            if whole
            else remedy
        )
    case.report(
        "override-splits-fused-experts",
        "warning",
        f"In {layers}, ffn_up_exps and ffn_gate_exps are on different devices. ik fuses the two, so it copies"
        " weights for every token and decoding can be several times slower.",
        "Keep a layer's up and gate on one device; the corrected command keeps both in RAM.",
    )
    # The rule that moves one of a pair is at fault, not the catch-all that takes the other.
    guilty = {min(filter(None, pair), key=[rule for _, rule in rules].index) for pair in pairs.values()}
    for item, rule in rules:
        if rule in guilty:
            item.judge(
                "harmful", "it puts a layer's up and gate experts on different devices, and ik fuses them"
            )
    if not case.no_gpu or case.doubts_no_gpu:
        case.items.insert(case.items.index(rules[0][0]), Item((), [], "active", correction=[remedy]))


def _advise_on_vram(case: Case) -> None:
    if case.no_gpu and not case.doubts_no_gpu:
        return
    flags, rules = case.flags, [rule for _, rule in _rules(case)]
    named = len({rule.buffer for rule in rules if not rule.to_host})
    count = max(named, _gpu_count(case) or 0) or None
    if case.ik and rules and count != 1:
        case.report(
            "overrides-with-pipeline-copies",
            "warning" if count else "note",
            "On several GPUs, a build with four pipeline copies can answer tensor overrides by asking for"
            " a compute buffer of hundreds of GiB.",
            "If the log shows n_copies=4, rebuild with -DGGML_SCHED_MAX_COPIES=1.",
        )
    ubatch = min(flags.integer("-ub") or 0, flags.integer("-b") or 2048)
    if ubatch > _LARGE_UBATCH and (not case.no_gpu or "-ngl" in flags):
        message = (
            f"-ub {ubatch} needs a compute buffer of several GiB on each GPU, and more at the first long"
            " prompt: the server can load and then run out of VRAM."
        )
        case.report(
            "large-ubatch", "warning", message, "Try a long prompt before relying on it, or lower -ub."
        )
    for k, v in (("-ctk", "-ctv"), ("-ctkd", "-ctvd")):
        types = [flags.value(flag) or "f16" for flag in (k, v)]
        has_v = not (case.model.is_mla if case.model else case.hints.mla)
        if types[0] != types[1] and has_v and (not case.no_gpu or "-ngl" in flags):
            message = (
                f"{k} {types[0]} with {v} {types[1]} is a pair for which not every GPU back end has a flash"
                " attention kernel."
            )
            case.report("kv-types-differ", "note", message, "Give both the same type.")


def _explain_layers(case: Case) -> None:
    in_ram = any(rule.to_host for _, rule in _rules(case)) or "-cmoe" in case.flags or "-ncmoe" in case.flags
    if in_ram and "-ngl" in case.flags and (not case.no_gpu or case.doubts_no_gpu):
        message = (
            "Whatever -ngl says, this is a hybrid run: some weights stay in RAM, which then sets the speed."
        )
        case.report("hybrid-offload", "note", message)
    order = case.command.env.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    if all(card.isdecimal() for card in order) and order != [str(index) for index in range(len(order))]:
        names = ", ".join(f"CUDA{index} is card {card}" for index, card in enumerate(order))
        case.report("gpus-renumbered", "note", f"CUDA_VISIBLE_DEVICES renumbers the cards: {names}.")
