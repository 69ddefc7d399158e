"""What every kind of run can be asked, checked before anything long begins."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mtptune.core.errors import InputError
from mtptune.sweep.measure.session import Limits
from mtptune.sweep.samples.objective import Objective
from mtptune.sweep.workloads.builtin.prompts import WORKLOADS
from mtptune.sweep.workloads.prompt import Prompt
from mtptune.sweep.workloads.prompt_files.reading import read_prompts
from mtptune.sweep.workloads.prompt_sets import REASONING, BuiltIn, Own, WithReasoning, Workloads

LONGEST_CHARS_PER_TOKEN = 8  # twice the usual, so that no prompt that fits is refused


@dataclass(frozen=True)
class Request:
    limits: Limits
    objective: Objective = Objective.DECODE
    tokens: int = 128
    prompt_file: Path | None = None
    workload_names: tuple[str, ...] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def own_prompts(self) -> list[Prompt]:
        prompts = read_prompts(self.prompt_file).prompts if self.prompt_file else []
        names = dict.fromkeys(prompt.workload for prompt in prompts)
        if prompts and (absent := [name for name in self.workload_names if name not in names]):
            raise InputError(
                f"{self.prompt_file} has no workload '{absent[0]}'.", f"It has: {', '.join(names)}."
            )
        return [p for p in prompts if not self.workload_names or p.workload in self.workload_names]

    def workloads(
        self, *, split: bool, usual: tuple[str, ...] = WORKLOADS, thinks: bool = False
    ) -> Workloads:
        names = tuple(dict.fromkeys(self.workload_names)) or usual
        answers = Own(self.own_prompts, split=split) if self.own_prompts else BuiltIn(names)
        return WithReasoning(answers) if thinks else answers

    def first_workloads(self, today: Workloads) -> Workloads:
        """What a run of method 1 was asking, in place of `today`."""
        if self.own_prompts:
            return Own(self.own_prompts, split=today.holds_out, in_file_order=True)
        return BuiltIn(tuple(name for name in today.names if name != REASONING))

    def check_room(self, context_tokens: int) -> None:
        """Refuse a run in which even the shortest prompt cannot fit. The server has the exact count."""
        chars = min((len(json.dumps(p.messages, ensure_ascii=False)) for p in self.own_prompts), default=0)
        if chars / LONGEST_CHARS_PER_TOKEN + self.tokens >= context_tokens:
            raise InputError(
                f"A prompt and an answer of {self.tokens} tokens do not fit a context of {context_tokens}.",
                "Raise the context, or lower --tokens.",
            )

    def to_json(self) -> dict[str, Any]:
        """The prompts count by their content: the file may move, or be saved in another encoding."""
        kept = ("id", "workload", "messages", "sampling", "fill_tokens")  # stored runs were hashed with these
        content = json.dumps(
            [{key: getattr(p, key) for key in kept} for p in self.own_prompts], sort_keys=True
        )
        digest = hashlib.sha256(content.encode()).hexdigest()[:12]
        return {
            "objective": self.objective.value,
            "tokens": self.tokens,
            "budget_s": self.limits.budget_s,
            "prompts": f"{len(self.own_prompts)} prompts ({digest})" if self.own_prompts else None,
            "workloads": list(self.workload_names),
            "sampling": dict(self.sampling),
            "max_vram_mib": self.limits.vram_mib,
            "max_ram_mib": self.limits.ram_mib,
        }
