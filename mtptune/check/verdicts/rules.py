"""The verdicts that need no more than a flag, its neighbours and the model."""

from mtptune.check.verdicts.case import Case
from mtptune.core.loopback import is_loopback
from mtptune.flags.rules.inert import inert_reason
from mtptune.flags.setup import size_text
from mtptune.flags.tables.catalogue import canonical
from mtptune.flags.with_defaults import DEFAULT_BATCH

_SETTING_FLAGS = {
    "cpu_moe": ("-cmoe", "-ncmoe"),
    "kv_offload": ("-nkvo", "-kvo"),
    "merge_up_gate": ("-muge",),
    "mla": ("-mla",),
    "repack": ("-rtr", "--repack", "--no-repack"),
    "mmap": ("--no-mmap",),
    "flash_attn": ("-fa", "-no-fa"),
    "numa": ("--numa",),
    "draft_p_min": ("--draft-p-min",),
}
_REPEATABLE = frozenset(
    map(
        canonical,
        (
            "-ot", "-otd", "--spec-type", "--spec-stage", "--override-kv", "--lora", "--lora-scaled", "--rpc",
            "--control-vector", "--control-vector-scaled", "--api-key", "-l", "-r", "--dry-sequence-breaker",
            "--spec-replace", "--chat-template-kwargs", "--allowlist-unicode-rule", "--allowlist-pieces",
            "--allowlist-keyword", "-op", "-gfm", "--api-key-file", "-a", "--tags", "--banned-string-file",
        ),
    )
)  # fmt: skip

_DEFAULTS = {
    "": "-b 2048, -ub 512, -ctk f16, -ctv f16, -sm layer, -mg 0, -cram 8192, --ctx-checkpoints 32, -cb,"
    " -ncmoe 0, -fa auto, --host 127.0.0.1, --port 8080, --seed -1, -n -1, --reasoning-budget -1,"
    " --presence-penalty 0, --frequency-penalty 0, --repeat-penalty 1, --top-k 40, --top-p 0.95",
    "ik": "-fa on, -fa 1, -mla 3, -amb 256, -np 1, -gr, -mea 256, --fit-margin 1024, -grt f16",
    "mainline": "--jinja, --fit on, --fit-target 1024, --repack, --mmap, -kvo, --cache-prompt, --warmup,"
    " -ngl auto, --load-mode auto, -ctkd f16, -ctvd f16, --no-context-shift",
}

_ROLE_PURPOSES = {
    "speed": "an option that can change speed; `mtptune ablate` measures it",
    "gpu": "an option of GPU offload; `mtptune ablate` measures it",
    "drafting": "an option of speculation",
    "model": "says what is loaded",
    "download": "says what is downloaded and loaded",
    "context": "shapes the context, and so what the model can read",
    "sampling": "a sampling default, which shapes the text and not the speed",
    "template": "shapes the prompt or the reply, not the speed",
    "address": "says how the server is reached",
    "server": "an option of the server, not of decoding speed",
    "logging": "changes what is logged",
}
_LARGE_PROMPT_CACHE_MIB = 8192


def judge_repeats(case: Case) -> None:
    for item in case.items:
        later = case.named(item.name)[-1] if item.now and case.entry(item) else item
        if later is not item and item.name not in _REPEATABLE and later.typed:
            item.judge("inert", f"the later {' '.join(later.typed)} replaces it", [])


def judge_other_programs(case: Case) -> None:
    for item in case.with_role("terminal"):
        item.judge("inert", "it is for llama-cli or a benchmark program; the server ignores it", [])


def judge_settings(case: Case) -> None:
    settings = case.settings
    # Where the machine is in doubt, it is asked second, and what it alone makes inert is kept.
    for profile in (None, case.profile):
        for name, flags in _SETTING_FLAGS.items():
            if case.named(*flags) and (why := inert_reason(name, settings, case.model, profile, case.caps)):
                case.inert(why, *flags, sure=profile is None or not case.elsewhere)


def judge_attention(case: Case) -> None:
    mla = case.model.is_mla if case.model else case.hints.mla
    sure = case.model is not None
    subject = "the model" if sure else "going by its file name, the model"
    flash = case.settings.flash_attn is not False
    if mla is False and not sure:
        case.inert(f"{subject} has no MLA", "-mla", sure=case.flags.value("-mla") == "3")
    if mla is False and flash:
        case.inert(f"{subject} has no MLA, and flash attention is on", "-amb", sure=sure)
    if mla and case.ik and flash and case.flags.value("-mla") != "0":
        case.inert(f"{subject} uses MLA, which keeps no V cache", "-ctv", sure=sure)
    if case.model and not case.model.is_sliding:
        case.inert("the model has no sliding-window layers", "--swa-full", "--swa-compress")
    if case.model and not case.model.is_moe:
        case.inert("the model is dense, so it has no experts", "-no-fmoe", "-ger", "-ser", "-no-ooae")
    for item in case.named("-ctv"):
        if item.undecided and item.value not in ("f16", "f32", "bf16") and flash:
            state = (
                "is on" if "-fa" in case.flags else "this build turns on by default, as older ones did not"
            )
            item.why = f"a quantized V cache needs flash attention, which {state}"


def judge_host(case: Case) -> None:
    flags = case.flags
    if case.caps.dialect == "mainline-9222":
        masks = ("-C", "-Cr", "-Cb", "-Crb", "--cpu-strict", "--cpu-strict-batch", "--poll", "--poll-batch")
        case.inert("this build's server never attaches its thread pool; use taskset or numactl", *masks)
    if off := next((flag for flag in ("-rtr", "--no-mmap") if flag in flags), None):
        case.inert(f"it acts on a mapped file, and {off} turns mmap off", "-thp")
    case.inert("ik no longer acts on it", "--rope-cache")
    if (flags.integer("-ub") or 0) > (batch := flags.integer("-b") or DEFAULT_BATCH):
        message = f"-ub {flags.value('-ub')} is cut to the batch size, {batch}."
        case.report("ubatch-above-batch", "warning", message, "Raise -b to at least the same.")
    for item in case.named("-t", "-tb"):
        if item.undecided and item.value.startswith(("-", "0")):
            item.why = "0 or less means every logical CPU, which is seldom the fastest"
    for item in case.named("-tb"):
        if item.value == flags.value("-t"):
            item.judge("default", "it follows -t anyway")


def judge_the_rest(case: Case) -> None:
    listed = f"{_DEFAULTS['']}, {_DEFAULTS[case.caps.family]}".split(", ")
    defaults = {_normal(*text.split()) for text in listed}
    for item in case.items:
        entry = case.entry(item)
        if item.verdict is not None or entry is None:
            continue
        if _normal(item.name, item.value) in defaults:
            item.judge("default", "the build does this anyway")
        elif item.why and "underscores" not in item.why:
            item.verdict = "active"
        else:
            item.judge("active", entry.purpose or _ROLE_PURPOSES[entry.role])


def _normal(flag: str, value: str = "") -> tuple[str, str]:
    return canonical(flag), value.removesuffix(".0")


def advise(case: Case) -> None:
    _advise_on_exposure(case)
    _advise_on_context(case)
    cache_mib = case.flags.integer("-cram") or 0
    if cache_mib > _LARGE_PROMPT_CACHE_MIB or cache_mib < 0:
        size = size_text(cache_mib) if cache_mib > 0 else "any amount"
        message = f"--cache-ram lets saved prompts take {size} of RAM beyond the weights and the KV cache."
        case.report("large-prompt-cache", "note", message)
    if names := [name for name in case.command.env if name.startswith("LLAMA_ARG_")]:
        order = "ik lets win over the command line, silently" if case.ik else "this review does not cover"
        message = f"{', '.join(names)} in the environment sets options too, which {order}."
        case.report("options-in-environment", "warning", message, "Write them as flags.")


def _advise_on_exposure(case: Case) -> None:
    keyed = any(flag in case.flags for flag in ("--api-key", "--api-key-file"))
    keyed |= any("API_KEY" in name for name in case.command.env)
    for item in case.named("--host")[-1:]:
        is_local = is_loopback(item.value) or item.value.endswith(".sock")
        if not keyed and item.verdict != "unknown" and not is_local:
            message = f"--host {item.value} with no API key opens the server to anyone on the network."
            case.report("open-server", "warning", message, "Add --api-key, or use --host 127.0.0.1.")


def _advise_on_context(case: Case) -> None:
    flags = case.flags
    trained = flags.integer("--yarn-orig-ctx") or (case.model and case.model.context_length)
    each = (flags.integer("-c") or 0) // (1 if "-kvu" in flags else max(1, flags.integer("-np") or 1))
    if trained and 0 < trained < each:
        scaled = "even with RoPE scaling, " if "--rope-scaling" in flags or "--rope-scale" in flags else ""
        message = (
            f"A context of {each:,} is {each / trained:.2g} times the trained length of {trained:,}:"
            f" {scaled}quality and stability past that are untested."
        )
        case.report("ctx-beyond-training", "warning", message, "Try a prompt of the length that you need.")
