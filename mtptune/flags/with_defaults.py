"""What the engine will really use: the settings, its own defaults, and the flags in `extra`."""

from dataclasses import dataclass
from functools import partial

from mtptune.flags.commands.argv import Flags
from mtptune.flags.tables.dialects import Dialect
from mtptune.flags.tables.drafters import NGRAM
from mtptune.flags.tables.settings import Settings
from mtptune.model.info import ModelInfo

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
    split_mode: str

    @property
    def ctx_per_request(self) -> int | None:
        return self.ctx if self.shared_cache or self.ctx is None else self.ctx // self.slots


def effective(settings: Settings, extra: Flags, model: ModelInfo | None, dialect: Dialect) -> Effective:
    value = partial(settings.or_default, dialect=dialect)
    may_compress = model is None or model.arch in dialect.swa_compress_archs
    return Effective(
        ctx=settings.ctx or (model.context_length if model else None),
        slots=value("slots"),
        shared_cache=dialect.shares_cache and (settings.slots is None or "-kvu" in extra),
        batch=value("batch"),
        ubatch=min(value("ubatch"), value("batch")),
        k_type=extra.value("-ctk") or settings.k_type or value("kv_type"),
        v_type=extra.value("-ctv") or settings.v_type or value("kv_type"),
        flash_attn=value("flash_attn") and not (model and model.arch in NO_FLASH_ATTN_ARCHS),
        mla=value("mla"),
        compact_window="--swa-full" not in extra
        if dialect.compacts_window
        else "--swa-compress" in extra and may_compress,
        mmap=value("mmap") and not (dialect.rewrites_in_place and value("repack")),
        repack=value("repack"),
        draft_len=(settings.drafters == (NGRAM,) and settings.ngram_len) or value("draft_len"),
        split_mode=extra.value("-sm") or value("split_mode"),
    )
