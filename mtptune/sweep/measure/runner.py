"""One trial on a real server: launch, warm up, send each prompt, and hand over each sample."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from mtptune.core.awake import naps
from mtptune.flags.tables.drafters import STEADY_KINDS
from mtptune.launch.logs.failure import REFUSED, ServerError
from mtptune.launch.process.meters import cards_used_mib
from mtptune.launch.process.resource_monitor import Sampler, Usage
from mtptune.launch.server.chat_check import refused_chats
from mtptune.launch.server.client import Client
from mtptune.launch.server.completion import Completion
from mtptune.launch.server.numa_eviction import Eviction, Evictor
from mtptune.launch.server.numa_placement import NUMA_SETTINGS, Placement, page_in, placement_of
from mtptune.launch.server.server import Server
from mtptune.launch.server.token_requests import guess
from mtptune.model.chat_template import part_of
from mtptune.sweep.measure.config import Ask, Config, Trial
from mtptune.sweep.measure.conversation import Conversation, Texts, is_chat
from mtptune.sweep.measure.identities import Identities
from mtptune.sweep.measure.pass_timing import time_passes
from mtptune.sweep.runs.folder import log_name
from mtptune.sweep.samples.sample import CONTROL, SLEPT, Sample, Trace
from mtptune.sweep.samples.validity import FEWEST_TOKENS, TEXT_KEPT_CHARS, Flaw, flaw
from mtptune.sweep.workloads.prompt import Prompt, asking

SPARE_TOKENS = 80  # room in the context for the longest draft
CHAT_TOKENS = 500  # of a short request with a tool, in a wordy template; a guess
SLOWNESS = 8  # a silence is a hang when it lasts this many times what the slowest prefill would need; a guess
SLOWEST_DISK_BYTES_S = 20e6  # when a model is paged in a page at a time; a guess

WARM_UP = Prompt(
    "warm-up",
    "warm-up",
    asking(
        "A visitor asks why the tide comes in twice a day, and why it is later each day than the day before. "
        "Answer her in a few plain sentences, without formulas."
    ),
)

# Stores a sample, and says whether there is time for another.
Record = Callable[[Sample], bool]


@dataclass(frozen=True)
class Waits:
    """How long a server may be silent before it counts as hung."""

    load_s: float
    answer_s: float
    prefill_tps: float | None = None

    def for_prompt(self, tokens: int) -> float:
        return max(self.answer_s, SLOWNESS * tokens / self.prefill_tps if self.prefill_tps else 0)


@runtime_checkable
class Runner(Protocol):
    def run(self, trial: Trial, launch: int, waits: Waits, record: Record) -> None: ...


@dataclass
class ServerRunner:
    logs: Path
    texts: Texts
    remote: Client | None = None
    identities: Identities = field(default_factory=Identities)
    evictor: Evictor = field(default_factory=Evictor)
    _server: Server | None = None

    def log_path(self, launch: int) -> Path:
        return self.logs / log_name(launch)

    def abort(self) -> None:
        """End the server from another thread. One that is just starting is missed, so call it again."""
        if self._server:
            self._server.stop()

    def run(self, trial: Trial, launch: int, waits: Waits, record: Record) -> None:
        config, server, visit, naps_before = trial.config, None, None, naps()
        eviction, cards_mib = None, None
        if config.command:
            self.identities.check(config.command)
        # The pool closes last: its threads end only once the server has.
        with ThreadPoolExecutor(trial.concurrency) as pool, ExitStack() as stack:
            try:
                if config.command and config.engine:
                    log, caps = self.log_path(launch), config.engine.caps
                    eviction = self.evictor.before_launch(config.command, caps)
                    cards_mib = None if caps.gpu is False else cards_used_mib()
                    self._server = Server(config.command, caps, log, load_timeout_s=waits.load_s)
                    server = stack.enter_context(self._server)
                client = server.client if server else self.remote
                assert client is not None
                sampler = (
                    stack.enter_context(Sampler(server.pid, cards_before_mib=cards_mib)) if server else None
                )
                visit = _Visit(self, trial, waits, client, server, sampler, pool, eviction)
                visit.send_all(record)
            except _SleptError:
                record(_slept(config))
            except ServerError as error:
                if naps() != naps_before:
                    record(_slept(config))
                    return
                failure = server.explain(error) if server else error.failure
                ask = visit and visit.current
                where = {"workload": ask.prompt.workload, "prompt": ask.prompt.id} if ask else {}
                cause = f"{failure.cause} {failure.fix}"
                record(config.sample(status="failed", reason=failure.kind, cause=cause, **where))


class _SleptError(Exception):
    """The process has seen the prompt, so it takes a new launch to ask again."""


def _slept(config: Config) -> Sample:
    return config.sample(status="void", reason=SLEPT, cause="The machine was suspended during the launch.")


@dataclass
class _Visit:
    """The requests to one live server."""

    runner: ServerRunner
    trial: Trial
    waits: Waits
    client: Client
    server: Server | None
    sampler: Sampler | None
    pool: ThreadPoolExecutor
    eviction: Eviction | None
    placement: Placement = field(default_factory=Placement)
    current: Ask | None = None
    context_tokens: int | None = None
    unmet: dict[str, str] = field(default_factory=dict)
    refused_chats: dict[str, str] | None = None
    traces: dict[Ask, Trace] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.talk = Conversation(self.client, self.runner.texts, self.trial.config, self._stall_s)

    def _stall_s(self, tokens: int) -> float:
        return self.waits.for_prompt(tokens * self.trial.concurrency)

    def send_all(self, record: Record) -> None:
        self._warm_up()
        if not self.trial.asks:
            record(self.trial.config.sample(status="void", reason=CONTROL, cause="It still works."))
        asks, width = self.trial.asks, self.trial.concurrency
        for start in range(0, len(asks), width):
            self.current = asks[start]
            # A list, so that every answer of the batch is stored even when time is up.
            in_time = [record(sample) for sample in self._send(asks[start : start + width])]
            if not all(in_time):
                return

    def _warm_up(self) -> None:
        config = self.trial.config
        self.context_tokens = self.client.context_size()
        paging_s = self.eviction.evicted_bytes / SLOWEST_DISK_BYTES_S if self.eviction else 0
        self._complete(Ask(config, WARM_UP), paging_s)
        if self.server:
            self._place(self.server, paging_s)
            if self.trial.checks_chat:
                stall_s = self.waits.for_prompt(CHAT_TOKENS)
                self.refused_chats = refused_chats(self.client, with_tools=config.has_tools, stall_s=stall_s)
            self.server.draft_ms()
            missed = [effect for effect in self.server.effects(config.settings) if effect.in_effect is False]
            # Whether anything is drafted depends on the prompt, so that is judged request by request.
            self.unmet = {effect.setting: effect.evidence for effect in missed if effect.setting != "spec"}

    def _place(self, server: Server, paging_s: float) -> None:
        if self.eviction is None:
            return
        config = self.trial.config
        vocabulary = max(self._tokens(Ask(config, WARM_UP))) + 1  # at least
        page_in(server, self.eviction, vocabulary, self.waits.answer_s + paging_s)
        self.placement = placement_of(server, config.settings, self.eviction)
        if self.placement.fault and not self.eviction.evicted_bytes:
            self.runner.evictor.forget()  # something else may have read the model since the last launch

    def _send(self, asks: Sequence[Ask]) -> list[Sample]:
        """A request that a sound server turns down costs only that prompt."""
        naps_before = naps()
        try:
            samples = [self._guess(asks[0], asks[0].recorded)] if asks[0].recorded else self._time(asks)
            if asks[0].times_passes and samples[0].tokens:
                tokens = self._tokens(asks[0])
                pass_ms = time_passes(self.client, tokens, self.context_tokens, self._stall_s(len(tokens)))
                samples[0] = samples[0].model_copy(update={"pass_ms": pass_ms})
        except ServerError as error:
            is_refusal = error.failure.code == REFUSED
            failure = self.server.explain(error) if self.server and is_refusal else error.failure
            if failure.code != REFUSED or failure.kind == "crash" or asks[0].prompt.fill_tokens or asks[1:]:
                raise
            samples = [
                self._void(asks[0], "too_long" if failure.kind == "context_full" else REFUSED, error.cause)
            ]
        if naps() != naps_before:
            raise _SleptError
        return samples

    def _time(self, asks: Sequence[Ask]) -> list[Sample]:
        sent = [ask for ask in asks if self._fits(ask)]
        samples = [self._too_long(ask) for ask in asks if ask not in sent]
        if not sent:
            return samples
        reusable = self.talk.prepare(sent[0].prompt)
        if reusable and self.server:
            self.server.draft_ms()  # filling the cache is no part of the request
        with ExitStack() as stack:
            usage = stack.enter_context(self.sampler.window()) if self.sampler else Usage()
            # One request stays on this thread, where Ctrl-C can reach it.
            answers = list((self.pool.map if len(sent) > 1 else map)(self._complete, sent))
        draft_ms = self.server.draft_ms() if self.server else None
        # The cost of requests that overlap cannot be told apart.
        spent = asdict(usage) | reusable | ({"joules": None} if len(sent) > 1 else {"draft_ms": draft_ms})
        return samples + [self._sample(ask, answer, spent) for ask, answer in zip(sent, answers, strict=True)]

    def _guess(self, ask: Ask, recorded: Trace) -> Sample:
        found = guess(
            self.client, recorded.prompt, recorded.answer, stall_s=self._stall_s(len(recorded.prompt))
        )
        return ask.config.sample(
            status="ok",
            workload=ask.prompt.workload,
            prompt=ask.prompt.id,
            decode_tps=1000 / found.step_ms if found and found.step_ms else None,
            prefill_tps=found.prefill_tps if found else None,
            load_s=self.server.load_s if self.server else None,
            trace=found and Trace(is_right=found.is_right, sureness=found.sureness),
        )

    def _answer_tokens(self, ask: Ask) -> int:
        if ask.prompt is WARM_UP or ask.prompt.fill_tokens:
            return FEWEST_TOKENS
        return min(self.runner.texts.answer_tokens, ask.max_tokens or self.runner.texts.answer_tokens)

    def _tokens(self, ask: Ask) -> list[int]:
        prompt, tokens = ask.prompt, self.talk.rendered(ask.prompt).tokens
        if prompt.fill_tokens is None:
            return tokens
        room = min(prompt.fill_tokens, self.context_tokens or prompt.fill_tokens) - FEWEST_TOKENS
        room = max(room - SPARE_TOKENS, room // 2)
        # Cut from the middle, to keep the template's opening and closing.
        return tokens if len(tokens) <= room else tokens[: room // 2] + tokens[-(room - room // 2) :]

    def _fits(self, ask: Ask) -> bool:
        needed = len(self._tokens(ask)) + self._answer_tokens(ask)
        return self.context_tokens is None or needed <= self.context_tokens

    def _complete(self, ask: Ask, paging_s: float = 0) -> Completion:
        prompt, tokens, max_tokens = ask.prompt, self._tokens(ask), self._answer_tokens(ask)
        if ask.records:
            answer, ids = self.talk.record(prompt, max_tokens)
            self.traces |= {ask: Trace(prompt=tokens, answer=ids)} if ids else {}
            return answer
        if is_chat(prompt):
            return self.talk.send(prompt, max_tokens)
        self.talk.forget()
        stall_s = self._stall_s(len(tokens)) + paging_s
        return self.client.complete(
            tokens, max_tokens=max_tokens, sampling=self.talk.sampling(prompt), stall_s=stall_s
        )

    def _too_long(self, ask: Ask) -> Sample:
        cause = (
            f"The prompt's {len(self._tokens(ask))} tokens and the answer do not fit "
            f"a context of {self.context_tokens}."
        )
        return self._void(ask, "too_long", cause)

    def _void(self, ask: Ask, reason: str, cause: str) -> Sample:
        where = {"workload": ask.prompt.workload, "prompt": ask.prompt.id}
        return ask.config.sample(status="void", reason=reason, cause=cause, **where)

    def _unmet(self, config: Config) -> dict[str, str]:
        silent = set(config.settings.stages) & set(STEADY_KINDS) and self.client.drafted == 0
        return self.unmet | ({"spec": "nothing was drafted"} if silent else {})

    def _flaw(self, ask: Ask, answer: Completion) -> Flaw | None:
        misplaced = dict.fromkeys(NUMA_SETTINGS, self.placement.fault) if self.placement.fault else {}
        for name, evidence in (self._unmet(ask.config) | misplaced).items():
            if name in ask.config.under_test:
                return "no_effect", f"{name} did not take effect: {evidence.rstrip('.')}."
        return None if ask.prompt.fill_tokens else flaw(answer, self._answer_tokens(ask))

    def _sample(self, ask: Ask, answer: Completion, spent: Mapping[str, Any]) -> Sample:
        reason, cause = self._flaw(ask, answer) or (None, None)
        greedy = self.talk.sampling(ask.prompt)["temperature"] <= 0
        cached = answer.cached_tokens
        if cached is None:
            cached = max(0, len(self._tokens(ask)) - answer.prompt_tokens)
        return ask.config.sample(
            depth=cached + answer.prompt_tokens,
            cached_tokens=cached,
            trace=self.traces.get(ask),
            turn_ms=answer.wall_ms or None,
            status="void" if reason else "ok",
            reason=reason,
            cause=cause,
            workload=ask.prompt.workload,
            prompt=ask.prompt.id,
            part=part_of(answer.text, starts_inside=self.talk.rendered(ask.prompt).in_reasoning),
            templated=self.talk.rendered(ask.prompt).is_templated,
            refused_chats=self.refused_chats,
            prompt_tokens=answer.prompt_tokens,
            tokens=answer.tokens,
            decode_tps=answer.decode_tps or None,
            prefill_tps=answer.prefill_tps or None,
            ttft_ms=answer.ttft_ms or None,
            drafted=answer.drafted,
            accepted=answer.accepted,
            acceptance=answer.accepted / answer.drafted if answer.drafted else None,
            by_position=answer.by_position,
            load_s=self.server.load_s if self.server else None,
            node_shares=self.placement.shares,
            numa_fault=self.placement.fault,
            unmet=list(self._unmet(ask.config)),
            text_start=answer.text[:TEXT_KEPT_CHARS] if greedy else None,
            **spent,
        )
