"""What the engine will really use: the settings, its own defaults, and the flags in `extra`."""

from dataclasses import dataclass, replace
from itertools import pairwise

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.tables.settings import Settings
from mtptune.model.info import ModelInfo

IK_MLA_ARCHS = frozenset({"deepseek2", "glm-dsa", "mistral4", "bailingmoe3"})
DEFAULT_BATCH = 2048  # of both engines
DEFAULT_UBATCH = 512
NO_FLASH_ATTN_ARCHS = frozenset({"grok", "openpangu"})


@dataclass(frozen=True)
class Effective:
    ctx: int | None  # None: the training length, which is not known
    slots: int
    shared_cache: bool  # the slots draw on one pool of `ctx` cells, instead of dividing it
    batch: int
    ubatch: int
    k_type: str
    v_type: str
    flash_attn: bool
    mla: int
    compact_window: bool  # sliding-window layers keep only their window
    mmap: bool
    repack: bool
    draft_len: int

    @property
    def ctx_per_request(self) -> int | None:
        return self.ctx if self.shared_cache or self.ctx is None else self.ctx // self.slots


def extra_values(settings: Settings, *flags: str) -> list[str]:
    """The word after each use of one of `flags` among the passed-through flags."""
    return [value for word, value in pairwise(settings.extra) if _spelled(word) in flags]


def has_extra(settings: Settings, *flags: str) -> bool:
    return any(_spelled(word) in flags for word in settings.extra)


def _spelled(word: str) -> str:
    return word.replace("_", "-") if word.startswith("--") else word


def with_overrides(model: ModelInfo, settings: Settings) -> ModelInfo:
    """The model as the engine sees it after `--override-kv KEY=int:N`."""
    changes = {}
    for value in extra_values(settings, "--override-kv"):
        for rule in value.split(","):
            key, _, number = rule.partition("=int:")
            if number.isdecimal() and len(number) < 10 and not key.endswith(".block_count"):
                changes[key] = int(number)
    return replace(model, metadata={**model.metadata, **changes}) if changes else model


def drafter_needs_whole_batch(settings: Settings, caps: Capabilities) -> bool:
    """ik hands a draft model the prompt as one batch, and aborts if the batch size is smaller."""
    return caps.family == "ik" and "draft" in settings.stages


def effective(settings: Settings, model: ModelInfo | None, caps: Capabilities) -> Effective:
    ik = caps.family == "ik"
    batch = settings.batch or DEFAULT_BATCH
    k_types = [settings.kv_type or "f16", *extra_values(settings, "-ctk", "--cache-type-k")]
    v_types = [settings.kv_type or "f16", *extra_values(settings, "-ctv", "--cache-type-v")]
    unified = settings.slots is None or has_extra(settings, "-kvu", "--kv-unified")
    repack = not ik if settings.repack is None else settings.repack
    return Effective(
        ctx=settings.ctx or (model.context_length if model else None),
        slots=settings.slots or (1 if ik else 4),
        shared_cache=not ik and unified,
        batch=batch,
        ubatch=min(settings.ubatch or DEFAULT_UBATCH, batch),
        k_type=k_types[-1],
        v_type=v_types[-1],
        flash_attn=settings.flash_attn is not False and not (model and model.arch in NO_FLASH_ATTN_ARCHS),
        mla=3 if settings.mla is None else settings.mla,
        compact_window=has_extra(settings, "--swa-compress") if ik else not has_extra(settings, "--swa-full"),
        mmap=settings.mmap is not False and not (ik and repack),
        repack=repack,
        draft_len=settings.draft_len or (3 if caps.dialect == "mainline" else 16),
    )
