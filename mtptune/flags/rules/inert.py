"""Settings that an engine accepts and that change nothing, and the kinds of speculation that can work."""

from collections.abc import Callable
from dataclasses import dataclass

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.predict.placement import place
from mtptune.flags.predict.repack import merge_obstacle, pinned_outranks_repack, repackable
from mtptune.flags.setup import no_gpu_reason
from mtptune.flags.tables.settings import LOOKUP_KINDS, Settings
from mtptune.flags.with_defaults import IK_MLA_ARCHS, NO_FLASH_ATTN_ARCHS
from mtptune.model.drafter import drafter_problem
from mtptune.model.info import ASSISTANT_ARCHS, SPECIAL_DRAFTERS, ModelInfo
from mtptune.probe.profile import Profile

_QWEN = frozenset({"qwen35", "qwen35moe"})
_IK_MTP = _QWEN | {"glm4moe", "glm-dsa", "deepseek4", "step35", "openpangu"}
_MTP_ARCHS = {
    "ik": _IK_MTP,
    "ik-june": _QWEN | {"glm4moe", "glm-dsa"},
    "mainline-9222": _QWEN,
    "mainline": _QWEN | {
        "qwen3next", "qwen4exp", "glm4moe", "glm-dsa", "glm5-next", "deepseek2", "deepseek32", "deepseek4",
        "deepseek41", "step35", "mimo2", "nemotron_h_moe", "bailingmoe3", "cohere2moe", "hy_v3", "mellum",
        "xing4_0",
    },
}  # fmt: skip


def mtp_obstacle(model: ModelInfo, draft: ModelInfo | None, caps: Capabilities) -> str | None:
    """Why MTP cannot run for this model on this build."""
    if not _lists(caps, "mtp"):
        return "this build has no MTP"
    if draft and draft.is_mtp_drafter:
        return drafter_problem(model, draft) or _head_file_obstacle(draft, caps)
    if model.declared_mtp_layers and not model.mtp_layers:
        return "the header declares an MTP head, but the file lacks its tensors"
    if model.mtp_layers and not model.declared_mtp_layers:
        return "the file has MTP tensors, but its header does not declare them"
    if not model.has_mtp:
        return "the file has no MTP head"
    if model.arch not in _MTP_ARCHS[caps.dialect]:
        return f"this build does not run the MTP head of {model.arch} models"
    if caps.dialect == "mainline-9222" and len(model.mtp_layers) > 1:
        return "this build runs an MTP head of one block only"
    return None


def _head_file_obstacle(draft: ModelInfo, caps: Capabilities) -> str | None:
    if caps.family == "ik":
        loads = draft.arch in ASSISTANT_ARCHS | {"step35", "deepseek4"}
    else:
        loads = draft.arch in _MTP_ARCHS[caps.dialect] or (
            draft.arch == "gemma4-assistant" and caps.dialect == "mainline"
        )
    return None if loads else f"this build does not load a separate MTP head of the kind {draft.arch}"


def _lists(caps: Capabilities, kind: str) -> bool:
    return kind in caps.spec_types or f"draft-{kind}" in caps.spec_types


def spec_kinds(model: ModelInfo, draft: ModelInfo | None, caps: Capabilities) -> list[str]:
    """The values of `spec` that can work, the most promising first."""
    drafters = [] if mtp_obstacle(model, draft, caps) else ["mtp"]
    if draft and not draft.is_mtp_drafter and not drafter_problem(model, draft):
        kind = SPECIAL_DRAFTERS.get(draft.arch, "draft")
        # EAGLE-3 parses everywhere, and drafts only on recent mainline.
        if kind == "draft" or (_lists(caps, kind) and (kind != "eagle3" or caps.dialect == "mainline")):
            drafters.append(kind)
    if "ngram-mod" not in caps.spec_types:
        return drafters
    return [*drafters, "ngram", *(f"ngram+{kind}" for kind in drafters if kind in ("mtp", "draft"))]


@dataclass(frozen=True)
class _Case:
    settings: Settings
    model: ModelInfo | None
    profile: Profile | None
    caps: Capabilities


def inert_reason(
    name: str, settings: Settings, model: ModelInfo | None, profile: Profile | None, caps: Capabilities
) -> str | None:
    """Why the setting `name` changes nothing here. None where it does, or where that cannot be told."""
    rule = _RULES.get(name)
    return rule(_Case(settings, model, profile, caps)) if rule else None


def _gpu_layers(case: _Case) -> str | None:
    return no_gpu_reason(case.settings, case.profile, case.caps)


def _nothing_offloaded(case: _Case) -> str | None:
    return _gpu_layers(case) or ("no layer is on a GPU" if case.settings.gpu_layers == 0 else None)


def _cpu_moe(case: _Case) -> str | None:
    dense = "the model is dense, so it has no experts" if case.model and not case.model.is_moe else None
    return _nothing_offloaded(case) or dense


def _merge_up_gate(case: _Case) -> str | None:
    if case.caps.family != "ik":
        return "only ik merges experts as it loads"
    return merge_obstacle(case.model) if case.model else None


def _mla(case: _Case) -> str | None:
    if case.caps.family != "ik":
        return "mainline takes the MLA mode from the file"
    if case.model and case.model.arch not in IK_MLA_ARCHS:
        return f"ik has no MLA mode for {case.model.arch} models"
    return None


def _repack(case: _Case) -> str | None:
    if not case.model or not case.model.tensors:
        return None
    if not repackable(case.model.tensors, case.profile, case.caps):
        return f"this build has no repacked form of the model's {case.model.quant} tensors"
    if pinned_outranks_repack(case.settings, case.profile, case.caps):
        return "beside a GPU, mainline keeps weights in pinned memory and does not repack them"
    if not repackable(
        place(case.model, case.settings, case.profile, case.caps).host, case.profile, case.caps
    ):
        return "only weights in RAM are repacked, and these are on the GPU"
    return None


def _mmap(case: _Case) -> str | None:
    settings = case.settings
    if case.caps.family != "ik":
        return None
    if settings.repack:
        return "runtime repack already turns mmap off"
    if settings.merge_up_gate and case.model and not merge_obstacle(case.model):
        return "merging experts already turns mmap off"
    return None


def _flash_attn(case: _Case) -> str | None:
    if case.model and case.model.arch in NO_FLASH_ATTN_ARCHS:
        return f"the engine turns flash attention off for {case.model.arch} models"
    return None


def _numa(case: _Case) -> str | None:
    return "this machine has one NUMA node" if case.profile and len(case.profile.numa) == 1 else None


def _draft_len(case: _Case) -> str | None:
    return None if case.settings.stages else "speculation is off"


def _no_drafter(case: _Case) -> str | None:
    stages = case.settings.stages
    if stages and all(stage.startswith(LOOKUP_KINDS) for stage in stages):
        return "n-gram speculation runs no model"
    return _draft_len(case)


def _ngram_match(case: _Case) -> str | None:
    return _draft_len(case) or (None if "ngram" in case.settings.stages else "spec does not include ngram")


def _draft_p_min(case: _Case) -> str | None:
    if case.caps.family == "ik" and case.settings.stages == ("mtp",) and case.settings.draft_len == 1:
        return "ik always keeps an MTP head's first draft token"
    return _no_drafter(case)


def _drafter_on(case: _Case) -> str | None:
    return _gpu_layers(case) or _no_drafter(case)


def _drafter_threads(case: _Case) -> str | None:
    if case.model and case.model.has_mtp and case.settings.stages[-1:] == ("mtp",):
        return "an MTP head in the model's own file runs on the model's threads"
    return _no_drafter(case)


_RULES: dict[str, Callable[[_Case], str | None]] = {
    "gpu_layers": _gpu_layers,
    "kv_offload": _nothing_offloaded,
    "cpu_moe": _cpu_moe,
    "merge_up_gate": _merge_up_gate,
    "mla": _mla,
    "repack": _repack,
    "mmap": _mmap,
    "flash_attn": _flash_attn,
    "numa": _numa,
    "numa_node": _numa,
    "draft_len": _draft_len,
    "draft_p_min": _draft_p_min,
    "ngram_match": _ngram_match,
    "drafter_on": _drafter_on,
    "drafter_threads": _drafter_threads,
}
