"""The settings to start from for one model, machine and build, with a reason for each."""

from dataclasses import asdict, dataclass
from typing import Any

from mtptune.core.errors import InputError
from mtptune.core.findings import Finding
from mtptune.core.text import MIB
from mtptune.flags.capabilities import Capabilities
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.rendering import Rendered, render
from mtptune.flags.predict.memory import Memory, mtp_output_bytes
from mtptune.flags.predict.placement import drafts_from_head
from mtptune.flags.predict.speculation import best_draft_len
from mtptune.flags.predict.speed import Speed, draft_token_cost, estimate_speed
from mtptune.flags.propose.builder import Plan, sentence
from mtptune.flags.propose.gpu import DrafterPlace, choose_gpu_batch, choose_offload, drafter_places
from mtptune.flags.propose.host import choose_loading, choose_numa, choose_threads
from mtptune.flags.rules.inert import inert_reason, mtp_obstacle, spec_kinds
from mtptune.flags.rules.judge import hazards
from mtptune.flags.setup import size_text
from mtptune.flags.tables.settings import LOOKUP_KINDS, Settings
from mtptune.flags.with_defaults import DEFAULT_BATCH, DEFAULT_UBATCH, drafter_needs_whole_batch
from mtptune.model.drafter import check_drafter
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Profile

DEFAULT_CTX = 8192
SMALLEST_CTX = 2048
# Assumed until a sweep measures them.
_ACCEPTANCE = {"mtp": 0.8, "draft": 0.7}
_LONGEST_UNMEASURED_DRAFT = 3
_NGRAM_DRAFT_LEN = 16
_NGRAM_MATCH = 12  # ik's default
_NOTHING_FIXED = Settings()


@dataclass(frozen=True)
class Proposal:
    settings: Settings
    reasons: dict[str, str]
    left_out: dict[str, str]  # why each other setting is left to the engine
    words: dict[str, tuple[str, ...]]  # the flags that carry each setting
    command: Command
    memory: Memory
    speed: Speed
    drafter_places: list[DrafterPlace]
    findings: list[Finding]
    model: ModelInfo
    dialect: str

    def to_json(self) -> dict[str, Any]:
        return {
            "argv": self.command.argv,
            "env": dict(self.command.env),
            "settings": self.settings.given(),
            "reasons": self.reasons,
            "left_out": self.left_out,
            "memory": self.memory.to_json(),
            "estimate": asdict(self.speed),
            "drafter_places": [asdict(place) for place in self.drafter_places],
            "findings": [finding.to_json() for finding in self.findings],
            "engine": self.dialect,
            "model": self.model.identity()
            | {"traits": self.model.traits, "engines": sorted(self.model.engines)},
        }


def propose(
    model: ModelInfo,
    profile: Profile,
    caps: Capabilities,
    *,
    draft: ModelInfo | None = None,
    fixed: Settings = _NOTHING_FIXED,
    program: str = "llama-server",
) -> Proposal:
    """What is in `fixed` is kept, and the rest is chosen around it. Raises InputError for a wrong drafter."""
    _check_input(model, draft, profile, fixed)
    plan = _plan_that_fits(model, draft, profile, caps, fixed)
    draft_path = str(draft.path) if draft else None

    def rendered_now() -> Rendered:
        return render(
            plan.settings, caps, model=str(model.path), draft=draft_path, program=program, model_info=model
        )

    for name in rendered_now().unsupported:
        plan.leave(name, "This build has no flag for it.")
    rendered, settings = rendered_now(), plan.settings
    given = settings.given()
    reasons = {name: plan.reasons.get(name, "You set it.") for name in given}
    inert = [
        Finding("setting-inert", "note", f"{name} changes nothing here: {why}.", "Leave it out.")
        for name in fixed.given()
        if name not in rendered.unsupported and (why := inert_reason(name, settings, model, profile, caps))
    ]
    return Proposal(
        settings=settings,
        reasons=reasons,
        left_out={
            name: plan.reasons[name] for name in Settings.model_fields if name in plan.reasons.keys() - given
        },
        words={name: tuple(words) for name, words in rendered.by_setting.items()},
        command=rendered.command,
        memory=plan.memory(),
        speed=estimate_speed(model, settings, profile, caps),
        drafter_places=drafter_places(model, settings, profile, caps, draft),
        findings=[*hazards(settings, model, profile, caps, draft), *rendered.findings, *inert],
        model=model,
        dialect=caps.dialect,
    )


def _check_input(model: ModelInfo, draft: ModelInfo | None, profile: Profile, fixed: Settings) -> None:
    if draft:
        check_drafter(model, draft)
    elif {"draft", "dflash", "eagle3"} & set(fixed.stages):
        raise InputError(f"spec={fixed.spec} needs a draft model.", "Name one with --draft FILE.")
    nodes = [node.id for node in profile.numa]
    if nodes and fixed.numa_node not in (None, *nodes):
        raise InputError(
            f"There is no NUMA node {fixed.numa_node}.", f"Use one of: {', '.join(map(str, nodes))}."
        )


def _plan_that_fits(
    model: ModelInfo, draft: ModelInfo | None, profile: Profile, caps: Capabilities, fixed: Settings
) -> Plan:
    """The context is halved only where that makes the whole fit."""

    def plan_for(ctx: int, why: str) -> Plan:
        plan = Plan(model, draft, profile, caps, fixed, fixed)
        plan.choose("ctx", ctx * (fixed.slots or 1), why)
        for step in _STEPS:
            step(plan)
        return plan

    trained = model.context_length
    ctx = min(trained or DEFAULT_CTX, DEFAULT_CTX)
    why = f"{ctx:,} tokens a request, " + (
        "the length that the model was trained on."
        if ctx == trained
        else f"a modest default. --set ctx=N raises it{f', up to {trained:,}' if trained else ''}."
    )
    first = plan = plan_for(ctx, why)
    while plan.memory().fits is False and fixed.ctx is None and ctx // 2 >= SMALLEST_CTX:
        ctx //= 2
        plan = plan_for(ctx, f"{ctx:,} tokens a request: twice that would not fit in memory.")
    return first if plan.memory().fits is False else plan


def _choose_attention(plan: Plan) -> None:
    plan.choose("slots", 1, "One request at a time gets the whole context.")
    plan.leave("kv_type", "A quantised cache changes what the model writes, so that is your choice.")
    if not plan.leave_if_inert("flash_attn"):
        plan.choose("flash_attn", True, "It needs less memory, and keeps its speed as the context fills.")
    if not plan.leave_if_inert("mla"):
        plan.choose("mla", 3, "It caches only the compressed keys, and has the fastest prompt path.")


def _choose_speculation(plan: Plan) -> None:
    kinds = spec_kinds(plan.model, plan.draft, plan.caps)
    if plan.draft and not plan.draft.is_mtp_drafter:
        kinds.sort(key=lambda kind: kind == "mtp" or "ngram" in kind)  # the file that was named comes first
    no_head = sentence(mtp_obstacle(plan.model, plan.draft, plan.caps) or "there is no drafter")
    if plan.caps.family == "ik" and (plan.settings.slots or 1) > 1:
        plan.leave("spec", "ik speculates with one slot only.")
    elif not kinds:
        plan.leave("spec", no_head)
    elif kinds[0] == "mtp":
        plan.choose(
            "spec", "mtp", "The model's MTP head drafts tokens, and one pass over the weights checks them."
        )
    elif plan.draft and kinds[0] != "ngram":
        why = (
            f"{plan.draft.path.name} drafts tokens, and one pass over the model's weights checks them. "
            "That can be slower than no drafter, above all on prose: `mtptune sweep` measures it."
        )
        plan.choose("spec", kinds[0], why)
    elif plan.model.is_recurrent:
        plan.leave("spec", f"{no_head} Long n-gram drafts would each need copies of the recurrent state.")
    else:
        why = "N-grams draft text that repeats the context: a gain on edits, little change elsewhere."
        plan.choose("spec", "ngram", why)
    _choose_draft_length(plan)
    _choose_ngram_match(plan)


def _choose_ngram_match(plan: Plan) -> None:
    if plan.leave_if_inert("ngram_match"):
        return
    if plan.caps.has("--spec-ngram-mod-n-match"):
        why = "The default waits for 24 copied tokens, and so misses much of an edit."
        plan.choose("ngram_match", _NGRAM_MATCH, why)
    else:
        plan.leave("ngram_match", f"The default, {_NGRAM_MATCH} tokens, is short enough to follow an edit.")


def _choose_draft_length(plan: Plan) -> None:
    if plan.leave_if_inert("draft_len"):
        plan.leave_if_inert("draft_p_min")
        return
    drafter = plan.settings.stages[-1]
    if drafter.startswith(LOOKUP_KINDS):
        plan.leave_if_inert("draft_p_min")
        plan.choose(
            "draft_len", _NGRAM_DRAFT_LEN, "An n-gram draft is free to make, but a wrong one must be checked."
        )
    else:
        acceptance = _ACCEPTANCE.get(drafter, _ACCEPTANCE["draft"])
        cost = draft_token_cost(plan.model, plan.settings, plan.profile, plan.caps, plan.draft)
        length = max(1, best_draft_len(acceptance, cost, _LONGEST_UNMEASURED_DRAFT))
        why = f"The best short draft by estimate, at an assumed {acceptance:.0%} acceptance."
        plan.choose("draft_len", length, why)
        plan.choose(
            "draft_p_min", 0.0, "Every draft runs to its full length. The default differs between builds."
        )


def _choose_batch(plan: Plan) -> None:
    ctx, ubatch = plan.settings.ctx or DEFAULT_CTX, plan.fixed.ubatch or DEFAULT_UBATCH
    output_mib = mtp_output_bytes(plan.model, DEFAULT_BATCH) / MIB
    if plan.caps.family == "ik" and drafts_from_head(plan.settings, plan.model) and output_mib > 512:
        why = f"With MTP, ik keeps a batch of logits in RAM: {size_text(output_mib)} at its default size."
        plan.choose("batch", ubatch, why)
    elif drafter_needs_whole_batch(plan.settings, plan.caps):
        why = "ik hands a draft model the whole prompt as one batch, and aborts if the batch is shorter."
        plan.choose("batch", max(ctx, ubatch), why)
    else:
        plan.choose(
            "batch",
            max(min(DEFAULT_BATCH, ctx), ubatch),
            "The most tokens taken in at once. It caps the micro-batch.",
        )
    why = "Prompts are computed this many tokens at a time. Larger needs more memory and seldom gains."
    plan.choose("ubatch", min(DEFAULT_UBATCH, ctx, plan.settings.batch or ctx), why)


_STEPS = (
    _choose_attention,
    _choose_speculation,
    _choose_batch,
    choose_offload,
    choose_gpu_batch,
    choose_numa,
    choose_threads,
    choose_loading,
)
