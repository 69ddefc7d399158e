"""Engine-neutral settings. None leaves a setting to the engine."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from mtptune.core.errors import InputError, suggest

Count = Annotated[int, Field(ge=1, le=1 << 30)]
Index = Annotated[int, Field(ge=0, le=1 << 30)]
KvType = Literal["f32", "f16", "bf16", "q8_0", "q6_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "q8_KV"]

# These change what the model writes or how much it can read, so a search never varies them unasked.
CHANGES_OUTPUT = frozenset({"ctx", "kv_type", "slots", "extra"})

# Kinds of speculation whose names start so draft from the text so far, with no model.
LOOKUP_KINDS = ("ngram", "suffix")

_SWITCHES = frozenset({"merge_up_gate", "mlock", "mmap", "repack", "flash_attn", "kv_offload"})
_OFF = {"spec": "none", "numa": "off", "cpu_moe": 0}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    threads: Count | None = None
    batch_threads: Count | None = None
    ctx: Count | None = None
    batch: Count | None = None
    ubatch: Count | None = None
    slots: Count | None = None
    gpu_layers: Index | None = None
    cpu_moe: Index | Literal["all"] | None = None
    merge_up_gate: bool | None = None
    mlock: bool | None = None
    mmap: bool | None = None
    repack: bool | None = None
    flash_attn: bool | None = None
    mla: Annotated[int, Field(ge=0, le=3)] | None = None
    kv_type: KvType | None = None
    kv_offload: bool | None = None
    # "interleave" and `numa_node` put numactl in front of the server; the others are the engine's own modes.
    numa: Literal["off", "distribute", "isolate", "numactl", "interleave"] | None = None
    numa_node: Index | None = None
    # none, mtp, draft, ngram, another type that the build lists, or a chain such as "ngram+draft".
    spec: Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*(\+[a-z][a-z0-9-]*)*$", max_length=80)] | None = None
    draft_len: Count | None = None
    draft_p_min: Annotated[float, Field(ge=0, le=1)] | None = None
    ngram_match: Count | None = None
    drafter_on: Literal["gpu", "cpu", "hybrid"] | None = None
    drafter_threads: Count | None = None
    extra: tuple[str, ...] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Take values as people type them; YAML reads a bare `off` as false."""
        name = info.field_name or ""
        if name == "extra":
            return shlex.split(value) if isinstance(value, str) else value or ()
        if isinstance(value, str):
            value = value.strip().lower().replace("q8_kv", "q8_KV")
            if value in ("default", "null"):
                return None
        if name in _OFF and (value is False or value in ("off", "none", "false")):
            return _OFF[name]
        if name == "cpu_moe" and (value is True or value in ("on", "true")):
            return "all"
        if isinstance(value, bool) and name not in _SWITCHES:
            raise ValueError("it is not an on/off setting")
        return value

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate what a user gave. Raises InputError."""
        for name in values:
            if name not in cls.model_fields:
                raise InputError(f"There is no setting '{name}'.", suggest(str(name), cls.model_fields))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            why = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if first["type"] == "string_pattern_mismatch":
                why = "it should be none, mtp, draft, ngram or another type that the build lists"
            raise InputError(f"{name} cannot be {values[name]!r}: {why}.", "Correct the value.") from error

    @classmethod
    def from_assignments(cls, assignments: Iterable[str]) -> Self:
        """Read `--set KEY=VALUE` options."""
        values = {}
        for assignment in assignments:
            name, equals, value = assignment.partition("=")
            if not equals:
                raise InputError(f"'{assignment}' has no value.", "Write it as KEY=VALUE, such as threads=8.")
            values[name.strip().replace("-", "_")] = value
        return cls.from_values(values)

    def replace(self, **changes: Any) -> Self:
        return self.from_values(self.given() | changes)

    def given(self) -> dict[str, Any]:
        """The settings that are not left to the engine, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def stages(self) -> tuple[str, ...]:
        """The kinds of speculation in use; empty for none."""
        return () if self.spec in (None, "none") else tuple(str(self.spec).split("+"))
