"""What every strategy works through: the budget, the samples so far, and what has been ruled out.

A strategy must decide from its samples alone, the clock included. A resumed run then replays it: each trial
that the store already holds is answered from there, and the first one that it lacks is launched. Several
hosts work the same way: they fill the store with the trials that the strategy expects, and it replays those.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from operator import attrgetter
from statistics import fmean

from mtptune.core.findings import Finding
from mtptune.core.units import MOST_DEPTHS
from mtptune.flags.tables.settings import CHANGES_TEXT
from mtptune.launch.logs.failure import REFUSED
from mtptune.sweep.measure.config import Ask, Config, Trial, differences
from mtptune.sweep.measure.dispatcher import Heat, Hosts, Launcher, Orders
from mtptune.sweep.measure.known_failures import Lessons
from mtptune.sweep.measure.runner import Runner, Waits
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.objective import Metric
from mtptune.sweep.samples.sample import (
    CONFIRM,
    CONTROL,
    DEPTH,
    GUESS,
    REFUSALS,
    SLEPT,
    Sample,
    chat_refusals,
    grouped,
    known,
)
from mtptune.sweep.samples.validity import diverges_early
from mtptune.sweep.workloads.depths import deepened
from mtptune.sweep.workloads.prompt import Prompt
from mtptune.sweep.workloads.prompt_sets import BuiltIn, Workloads

FIRST_WAIT_S = 600.0  # before anything is known about this model's pace; a guess
SHORTEST_FLOOR_S, LONGEST_FLOOR_S = 20, 60  # of a wait, otherwise a tenth of the budget; guesses
LOAD_MARGIN, ANSWER_MARGIN = 5, 2  # times the slowest load so far; guesses
UNTRIED_MARGIN = 1.25  # an untried configuration may be slower than those tried; a guess
DEEP_ROUNDS = 3  # the fewest that give a useful interval
MOST_MISHAPS = 3  # of one configuration, before they are taken to be its own; a guess
DIVERGED_SHARE = 0.75  # one early fork can be a near tie between two tokens; a guess
DIVERGED_LEAST = 3  # one launch's prompts


@dataclass(frozen=True)
class Limits:
    budget_s: float
    timeout_s: float | None = None
    pause_s: float = 0
    vram_mib: float | None = None
    ram_mib: float | None = None


class NotStoredError(Exception):
    """A replay has reached a trial that was never launched."""


class Session:
    def __init__(
        self,
        where: Runner | Hosts,
        workloads: Workloads,
        metric: Metric,
        limits: Limits,
        *,
        earlier: Iterable[Sample] = (),
        append: Callable[[Sample], None],
    ) -> None:
        self.workloads, self.metric, self.limits = workloads, metric, limits
        self.samples: list[Sample] = []
        self.findings: list[Finding] = []
        self.spent_s = 0.0
        self.launches_left = 0  # the strategy's own guess, for the time left
        self._launcher = Launcher(where, earlier, append, limits.pause_s)
        self._taken: dict[str, list[Sample]] = {}
        self._by_config: dict[str, list[Sample]] = defaultdict(list)
        self._costs_s: dict[Config, list[float]] = defaultdict(list)
        self._sets: dict[bool, dict[tuple[str, int], int]] = {False: {}, True: {}}
        self._lessons = Lessons()
        self._out: set[str] = set()
        self._yardstick: Config | None = None
        self._asks: dict[str, Callable[[int, Config], Sequence[Ask]]] = {}
        self._first_budget_s: float | None = None
        self._witness: Config | None = None
        self.set_aside: dict[str, tuple[Prompt, str]] = {}  # by id, each with the cause
        self.only_replays = False
        self.publish: Callable[[Result], None] = lambda _: None  # puts a conclusion so far on disk
        # Told of each launch: its trial, its number, its host, and a guess at the time that is left.
        self.announce: Callable[[Trial, int, str | None, float], None] = lambda *_: None
        self.most_loss = 1.0  # the share by which a winner may be slower than the baseline
        self.side_depth: int | None = None  # at which a confirmation of short prompts also times them

    @property
    def left_s(self) -> float:
        return self.limits.budget_s - self.spent_s

    def of(self, config: Config, stage: str | None = None) -> list[Sample]:
        return [sample for sample in self._by_config[config.id] if stage in (None, sample.stage)]

    @property
    def first_budget_s(self) -> float:
        """What must not change when the budget is raised follows from this."""
        return self._first_budget_s or self.limits.budget_s

    def stored(self) -> list[Sample]:
        """Also what the strategy has not asked for yet."""
        return [sample for own in self._launcher.stored.values() for sample in own]

    def define(self, stage: str, asks: Callable[[int, Config], Sequence[Ask]]) -> None:
        """For a stage whose launches do not simply answer their round's prompts."""
        self._asks[stage] = asks

    def expect_cost(self, config: Config, seconds: float) -> None:
        self._costs_s[config] = self._costs_s[config] or [seconds]

    def is_out(self, config: Config) -> bool:
        return config.id in self._out

    def rely_on(self, baseline: Config) -> None:
        """From now on a failure of the baseline costs a round, but does not end the comparison."""
        self._yardstick = self._witness = baseline

    def witness(self, config: Config) -> None:
        """While `config` works, a failure that repeats is the failing configuration's own."""
        self._witness = config

    def confirm_stage(self, *rivals: Config) -> str:
        """Other rivals meet the baseline anew; the same ones go on where they stopped."""
        met = grouped(self.samples, attrgetter("stage"))
        allowed = {config.id for config in (*rivals, self._yardstick) if config}
        stages = (f"{CONFIRM}-{number}" if number > 1 else CONFIRM for number in count(1))
        seen = ((stage, {sample.config for sample in met.get(stage, ())}) for stage in stages)
        return next(stage for stage, ids in seen if ids <= allowed and (rivals[0].id in ids or len(ids) < 2))

    def raise_budget(self, budget_s: float) -> None:
        self._first_budget_s = self._first_budget_s or budget_s
        self.limits = replace(self.limits, budget_s=budget_s)
        self.findings = [finding for finding in self.findings if finding.id == "baseline-failed"]
        # How far a smaller budget's replay gets depends on the store, so it may not keep prompts unsent.
        sent = {(sample.stage, sample.round) for sample in self.samples}
        for sets in self._sets.values():
            while sets and next(reversed(sets)) not in sent:
                sets.popitem()

    def cost_s(self, config: Config | None = None) -> float:
        """The expected time of one ordinary launch."""
        if own := self._costs_s.get(config) if config else None:
            return fmean(own)
        means = [fmean(costs) for costs in self._costs_s.values()]
        return UNTRIED_MARGIN * fmean(means) if means else 0

    def prompts(self, stage: str, round_: int) -> list[Prompt]:
        """The prompts of one round: the same for all its rivals, and new for each round."""
        fresh = stage.startswith(CONFIRM)
        index = self._sets[fresh].setdefault((stage, round_), len(self._sets[fresh]))
        return self.workloads.prompts(index, fresh=fresh, aside=self.set_aside)

    def trial(self, stage: str, round_: int, config: Config, only: Sequence[str] = ()) -> Trial:
        """One launch on the round's prompts, or on those of the workloads in `only`."""
        if stage in self._asks:
            return Trial(stage, round_, config, tuple(self._asks[stage](round_, config)))
        prompts = [p for p in self.prompts(stage, round_) if not only or set(only) & set(p.slices)]
        if self.side_depth and stage.startswith(CONFIRM) and round_ < DEEP_ROUNDS and not only:
            prompts += self._deep_prompts(stage, round_, self.side_depth)
        asks = tuple(Ask(config, prompt) for prompt in prompts)
        return Trial(stage, round_, config, asks, checks_chat=stage.startswith(CONFIRM) and round_ == 0)

    def _deep_prompts(self, stage: str, round_: int, depth: int) -> list[Prompt]:
        """Built-in ones stand in where the user's are too few for a process to see each only once."""
        index, sent = self._sets[True][stage, round_] + DEEP_ROUNDS, self.prompts(stage, round_)
        unseen = [p for p in self.workloads.prompts(index, fresh=True, aside=self.set_aside) if p not in sent]
        chosen = deepened(unseen or BuiltIn(("code", "prose")).prompts(index, fresh=True), depth)
        return [replace(prompt, stage=DEPTH) for prompt in chosen]

    @cached_property
    def depths(self) -> tuple[int, ...]:
        """Those that the workloads ask for."""
        sets = (self.workloads.prompts(index, fresh=True) for index in range(MOST_DEPTHS))
        return tuple(sorted({p.depth for prompts in sets for p in prompts if p.depth is not None}))

    def is_paid_for(self, stage: str, round_: int, config: Config) -> bool:
        return bool(self._launcher.stored.get(self.trial(stage, round_, config).key))

    def expect(self, heats: Iterable[Heat], *, until_s: float) -> None:
        """Name the trials that are about to be run, so that several hosts can take a heat each."""
        if self._launcher.is_shared:
            whole = [(heat, [trial for trial in heat if self._can_launch(trial)]) for heat in heats]
            rivals = [fit for heat, fit in whole if len(fit) >= min(2, len(heat))]
            self._complete(rivals, until_s - self.spent_s - self.cost_s())

    def measure(self, stage: str, round_: int, config: Config, only: Sequence[str] = ()) -> list[Sample]:
        trial = self.trial(stage, round_, config, only)
        is_new = trial.key not in self._taken
        samples = self.run(trial)
        while trial != (trial := self.trial(stage, round_, config, only)):  # others stand in for refused ones
            samples = self.run(trial)
        launches, rest = divmod(len(known(samples, "tokens")), len(trial.asks) or 1)
        if (
            is_new
            and not only
            and stage not in self._asks
            and launches
            and not rest
            and not any(s.is_mishap for s in samples)
        ):
            self._costs_s[config].append(sum(known(samples, "seconds")) / launches)
        return samples

    def run(self, trial: Trial) -> list[Sample]:
        is_new = trial.key not in self._taken
        if self.is_out(trial.config) or self.left_s <= 0 or not trial.asks:
            return self._taken.get(trial.key, [])
        if not self._launcher.stored[trial.key] and (why := self._hindrance(trial)):
            reason = "cannot_run" if trial.config.obstacle else "ruled_out"
            self._launcher.store(trial, trial.config.sample(status="skipped", reason=reason, cause=why))
        else:
            self._complete([[trial]], self.left_s)
        self._take(trial)
        self._judge(trial)
        self.launches_left -= is_new
        return self._taken[trial.key]

    def check_text(self, config: Config, reference: Config) -> None:
        """Disqualify `config` if its greedy answers keep parting from the reference's at their very start."""
        if (
            config.model != reference.model
            or CHANGES_TEXT & differences(config.settings, reference.settings).keys()
        ):
            return
        question = attrgetter("prompt", "prompt_tokens", "cached_tokens")
        mine, theirs = (
            {question(s): s.text_start for s in self.of(c) if s.timed} for c in (config, reference)
        )
        pairs = [(text, other) for key, text in mine.items() if text and (other := theirs.get(key))]
        forks = [pair for pair in pairs if diverges_early(*pair)]
        if len(forks) >= max(DIVERGED_LEAST, DIVERGED_SHARE * len(pairs)):
            cause = (
                f"{len(forks)} of {len(pairs)} greedy answers differ from those of '{reference.label}' "
                "at their start."
            )
            self._disqualify(config, "diverged", cause)

    def check_service(self, config: Config, baseline: Config) -> None:
        """Disqualify `config` if it turns down a kind of request, or a prompt, that the baseline answers."""
        mine, theirs = (chat_refusals(self.of(one)) for one in (config, baseline))
        if lacking := [name for name in mine if name not in theirs]:
            self._disqualify(config, "chat_refused", f"It does not answer {lacking[0]}. {mine[lacking[0]]}")
        answered = {sample.prompt for sample in self.of(baseline) if sample.tokens}
        refused = [s for s in self.of(config) if s.reason == REFUSED and s.prompt in answered]
        if len({sample.launch for sample in refused}) > 1:
            self._disqualify(
                config, REFUSED, f"It turns down prompts that the baseline answers. {refused[0].cause}"
            )

    def _hindrance(self, trial: Trial) -> str | None:
        return trial.config.obstacle or self._lessons.why_hopeless(trial.config, trial.stage)

    def _can_launch(self, trial: Trial) -> bool:
        return not self.is_out(trial.config) and not self._hindrance(trial)

    def _complete(self, heats: Sequence[Heat], begin_within_s: float) -> None:
        # The clock already holds what an earlier step took of these trials.
        keys = {trial.key for heat in heats for trial in heat}
        counted_s = sum(sample.seconds for key in keys for sample in self._taken.get(key, ()))
        left_s, begin_within_s = self.left_s + counted_s, begin_within_s + counted_s
        orders = Orders(self._waits(), left_s, begin_within_s, self._show, self._witness)
        self._launcher.complete(heats, orders)
        for trial in (trial for heat in heats for trial in heat if trial.key in self._taken):
            self._take(trial)

    def _take(self, trial: Trial) -> None:
        taken = self._taken.setdefault(trial.key, [])
        for sample in self._launcher.stored[trial.key][len(taken) :]:
            taken.append(sample)
            self.samples.append(sample)
            self._by_config[sample.config].append(sample)
            self.spent_s += sample.seconds
            if sample.config != trial.config.id:
                continue
            if (
                sample.reason in REFUSALS
                and sample.stage != DEPTH
                and sample.status == "void"
                and self._yardstick in (None, trial.config)
            ):
                asked = (ask.prompt for ask in trial.asks if ask.prompt.id == sample.prompt)
                self.set_aside |= {prompt.id: (prompt, sample.cause or "") for prompt in asked}
            if sample.status in ("failed", "skipped") and trial.config == self._yardstick:
                continue
            self._lessons.learn(trial.config, sample)
            if sample.status in ("failed", "skipped"):
                self._out.add(sample.config)

    def _judge(self, trial: Trial) -> None:
        samples = [s for s in self._taken[trial.key] if not s.is_mishap and s.reason != CONTROL]
        upsets = {s.trial for s in self.of(trial.config) if s.is_mishap and s.reason != SLEPT}
        if len(upsets) >= MOST_MISHAPS and trial.config != self._witness and self._witness:
            cause = (
                f"It failed in {len(upsets)} separate trials, though each time it worked when tried again."
            )
            self._disqualify(trial.config, "unreliable", cause)
        nonsense = [sample for sample in samples if sample.reason == "garbage"]
        if len(nonsense) > len(samples) / 2:
            self._disqualify(trial.config, "garbage", str(nonsense[0].cause))
        caps = (("VRAM", "vram_mib", self.limits.vram_mib), ("RAM", "rss_mib", self.limits.ram_mib))
        for name, measure, cap_mib in caps:
            if cap_mib and (peak_mib := max(known(samples, measure), default=0)) > cap_mib:
                cause = f"It used {peak_mib:.0f} MiB of {name}; the cap is {cap_mib:.0f} MiB."
                self._disqualify(trial.config, "over_cap", cause)

    def _disqualify(self, config: Config, reason: str, cause: str) -> None:
        last = self.of(config)[-1:]
        verdict = Trial(f"{last[0].stage if last else ''}-verdict", 0, config, ())
        if self.is_out(config) or verdict.key in self._taken:
            return
        if not self._launcher.stored[verdict.key]:
            sample = config.sample(status="failed", reason=reason, cause=cause)
            self._launcher.store(verdict, sample, *((last[0].launch, last[0].host) if last else ()))
        self._take(verdict)

    def _waits(self) -> Waits:
        if self.limits.timeout_s:
            return Waits(self.limits.timeout_s, self.limits.timeout_s)
        least_s = min(LONGEST_FLOOR_S, max(SHORTEST_FLOOR_S, self.limits.budget_s / 10))
        prefill_tps = known((s for s in self.samples if s.status == "ok" and s.stage != GUESS), "prefill_tps")
        if not prefill_tps:
            first_s = min(FIRST_WAIT_S, max(least_s, self.left_s / 2))
            return Waits(first_s, first_s)
        slowest_load_s = max(known(self.samples, "load_s"), default=0)
        # The first request may still have to page in what a mapped load left on disk.
        load_s, answer_s = (max(least_s, margin * slowest_load_s) for margin in (LOAD_MARGIN, ANSWER_MARGIN))
        return Waits(load_s, answer_s, min(prefill_tps))

    def _show(self, trial: Trial, launch: int, host: str | None) -> None:
        if self.only_replays:
            raise NotStoredError
        left_s = min(self.left_s, max(1, self.launches_left) * self.cost_s() / UNTRIED_MARGIN)
        self.announce(trial, launch, host, left_s)
