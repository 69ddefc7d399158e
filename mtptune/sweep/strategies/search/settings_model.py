"""One model of speed over all launches, for the settings other than speculation.

Effects add up in logarithms. Each launch takes several options at once, and the next is the one from which
most is to be learnt. A launch is scored by replaying the best speculation at its own costs, which is how the
settings and speculation meet.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat
from statistics import fmean
from typing import Any

import numpy as np

from mtptune.flags.rules.judge import idle_reason
from mtptune.flags.tables.settings import TABLE
from mtptune.sweep.measure.block import Ask, Block
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.lab import Lab
from mtptune.sweep.replay.costs import Costs, blended, measured_costs
from mtptune.sweep.runs.result import Change, Record
from mtptune.sweep.samples.objective import Metric, Objective
from mtptune.sweep.samples.sample import Sample
from mtptune.sweep.steps import edge
from mtptune.sweep.steps.guard import MOST_LOSS, turn_parts
from mtptune.sweep.steps.race import SETTINGS_NOISE, expected_noise
from mtptune.sweep.steps.space import Space, engine_of
from mtptune.sweep.steps.stages import DESIGN
from mtptune.sweep.strategies.search.beliefs import Array, Belief, worth
from mtptune.sweep.strategies.search.choices import STEPWISE, Option, options, placement_gain, varied
from mtptune.sweep.strategies.search.pairing import steadied, with_baseline
from mtptune.sweep.strategies.search.recording import compared_prompts, timing_passes

ANSWER_TOKENS = 32  # enough to time decoding, and to see that the text is right
HANDICAP = 0.3  # of its spread: an option is likelier to hurt, since the proposal has its reasons; a guess
PROMPT_WEIGHT = 0.15  # of prompt speed, in choosing what to try when decoding is the objective; a guess
CAUTION = 0.5  # deviations by which an option must lead the proposal; a guess
CLEAR = 2  # and by which a step must help for the next to be tried
DOUBT = 0.1  # the spread of a prompt-side option's effect on decoding, should it have one; a guess
NO_LOSS = 0.005  # in logarithms
CLEAR_PROMPT_GAIN = 0.03  # in logarithms; less is not worth leaving the proposal for
MOST_DESIGNS = 300  # that are weighed for each launch
UNKNOWN_LEVEL = 10.0  # the spread of a host's own log speed

Taken = tuple[Option, ...]
Score = Callable[[Costs], float]  # the gain of the best speculation


class Design(Record):
    """The options of one launch, as they are stored."""

    options: list[tuple[str, dict[str, Any]]]

    @classmethod
    def of(cls, taken: Taken) -> "Design":
        return cls(options=[(option.choice, dict(option.changes)) for option in taken])

    @property
    def taken(self) -> Taken:
        return tuple(Option(choice, tuple(changes.items())) for choice, changes in self.options)


def design_block(lab: Lab, baseline: Config, round_: int, config: Config) -> Block:
    asks = timing_passes([Ask(prompt, ANSWER_TOKENS) for prompt in compared_prompts(lab)])
    return with_baseline(lab, Block(DESIGN, round_, {config: asks}), baseline)


def launch_design(lab: Lab, baseline: Config, round_: int, config: Config) -> None:
    lab.run([design_block(lab, baseline, round_, config)])


def design_samples(lab: Lab, baseline: Config, round_: int, config: Config) -> list[Sample]:
    block = design_block(lab, baseline, round_, config)
    return steadied(lab, [sample for sample in lab.of(config, DESIGN) if sample.block == block.id], baseline)


def log_speeds(launch: Sequence[Sample], objective: Objective) -> dict[str, tuple[float, float]]:
    """Of decoding and of reading the prompt, by prompt."""
    decoding = Metric(objective if objective == Objective.ENERGY else Objective.DECODE)
    return {
        sample.prompt or "": (math.log(speed), -math.log(sample.ttft_ms))
        for sample in launch
        if sample.timed and (speed := decoding(sample)) and sample.ttft_ms
    }


@dataclass
class SettingsModel:
    lab: Lab
    space: Space
    base: Config  # without speculation
    decode_share: float  # of the objective
    is_guarded: bool
    launches: list[tuple[Taken, list[Sample]]] = field(default_factory=list)
    open: list[Option] = field(default_factory=list)
    dead: dict[Option, str] = field(default_factory=dict)  # with the verdict
    _failed: list[Taken] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.objective = self.lab.metric.objective
        self.open = options(self.space, self.base, self.objective)
        self._leads: dict[Option, float] = {}
        self._gains: dict[Score, list[float]] = {}  # one for each launch

    def widen(self, taken: Taken) -> None:
        """After a step that helped, the next is worth a try."""
        stepped = {option.choice for option in taken} & STEPWISE
        further = options(self.space, self.config(taken), self.objective) if stepped else []
        self.open += [
            one
            for one in further
            if one.choice in stepped and one not in self.open and self.config([one]) != self.base
        ]

    def config(self, taken: Iterable[Option]) -> Config:
        return varied(self.space, self.base, taken)

    def adopt(self, config: Config, launch: list[Sample]) -> None:
        """A launch of another command teaches too, if the options are all that tells it from the base."""
        settings, ours, traits = config.settings, self.base.settings, engine_of(config).caps.traits
        is_placed = self.space.candidate(config).uses_gpu or len(self.space.profile.numa) > 1
        is_alike = (config.engine, settings.extra, settings.threads or ours.threads) == (
            self.base.engine,
            ours.extra,
            ours.threads,
        )
        if config == self.base:
            self.launches.append(((), launch))
        elif is_alike and not is_placed and not settings.stages:
            held = tuple(
                o for o in self.open if all(settings.or_default(name, traits) == v for name, v in o.changes)
            )
            others = ({o.choice for o in self.open} & TABLE.keys()) - {o.choice for o in held}
            if all(settings.or_default(n, traits) in (None, ours.or_default(n, traits)) for n in others):
                self.launches.append((held, launch))

    def launch(self, taken: Taken, reference: Config) -> None:
        lab, round_ = self.lab, sum(taken == before for before, _ in self.launches)
        self.open += [option for option in taken if option not in self.open]  # widened before a stop
        config = edge.that_fits(
            lab, self.space, self.config(taken), partial(launch_design, lab, reference, round_)
        )
        lab.failures.check_text(config, reference)
        launch = design_samples(lab, reference, round_, config)
        unmet = {name for sample in launch for name in sample.unmet}
        if idle := [option for option in taken if unmet.intersection(dict(option.changes))]:
            self.dead |= dict.fromkeys(idle, "no_effect")
        elif lab.is_out(config) or not log_speeds(launch, self.objective):
            self._failed.append(taken)
        else:
            self.launches.append((taken, launch))
        for suspects in self._suspects():
            if len(suspects) == 1:
                self.dead[suspects[0]] = "failed"

    def _suspects(self) -> list[Taken]:
        """For each failure that no option explains yet, those of its options that have never worked."""
        worked = {option for taken, _ in self.launches for option in taken}
        return [
            tuple(o for o in taken if o not in worked)
            for taken in self._failed
            if not self.dead.keys() & taken
        ]

    def _rows(self, designs: Iterable[Taken], hosts: Iterable[str | None]) -> Array:
        known = list(dict.fromkeys([*(launch[0].host for _, launch in self.launches), None]))
        rows = [
            [option in taken for option in self.open] + [host == other for other in known]
            for taken, host in zip(designs, hosts, strict=False)
        ]
        return np.array(rows, float).reshape(-1, len(self.open) + len(known))

    def _prior(self, *, of_decoding: bool, doubted: Container[Option] = ()) -> Belief:
        """Prompt-side options leave decoding alone, except perhaps those that are `doubted`."""
        hosts = self._rows([()], [None]).shape[1] - len(self.open)
        means, spreads = [], []
        for option in self.open:
            if option not in self._leads:
                self._leads[option] = placement_gain(self.space, self.config([option]), self.base)
            tries, lead = option.tries, self._leads[option]
            spread = 0 if of_decoding and tries.prompt_only else tries.spread
            means.append(lead * of_decoding - HANDICAP * spread)
            spreads.append(math.hypot(spread or DOUBT * (option in doubted), lead / 4))
        return Belief(np.array(means + [0.0] * hosts), np.diag(spreads + [UNKNOWN_LEVEL] * hosts) ** 2)

    @property
    def noise(self) -> float:
        """Of one launch."""
        return expected_noise(self.lab, SETTINGS_NOISE) / math.sqrt(2)

    def _seen(self) -> Array:
        return self._rows(
            (taken for taken, _ in self.launches), (launch[0].host for _, launch in self.launches)
        )

    def beliefs(self, score: Score, *, doubts_all: bool = False) -> tuple[Belief, Belief]:
        """About decoding, with the best speculation, and about reading prompts."""
        speeds = [log_speeds(launch, self.objective) for _, launch in self.launches]
        usual = {p: np.mean([own[p] for own in speeds if p in own], axis=0) for own in speeds for p in own}
        common = [p for p in usual if all(p in own for own in speeds)]
        seen = np.array(
            [np.mean([own[p] - usual[p] for p in common or own], axis=0) for own in speeds]
        ).reshape(-1, 2)
        gains = self._gains.setdefault(score, [])
        curves = [measured_costs(launch) for _, launch in self.launches]
        if all(curves):
            gains += map(score, curves[len(gains) :])
            seen[:, 0] += np.log(gains)
        rows, prior = self._seen(), self._prior(of_decoding=True, doubted=self.open)
        decoding = prior.after(rows, seen[:, 0], self.noise)
        if not doubts_all:
            has_moved = (decoding.less(CLEAR) > prior.mean) | (decoding.less(-CLEAR) < prior.mean)
            doubted = list(compress(self.open, has_moved))
            decoding = self._prior(of_decoding=True, doubted=doubted).after(rows, seen[:, 0], self.noise)
        return decoding, self._prior(of_decoding=False).after(rows, seen[:, 1], self.noise)

    def _groups(self) -> list[list[int]]:
        live = [n for n, option in enumerate(self.open) if option not in self.dead]
        return [
            [n for n in live if self.open[n].choice == choice]
            for choice in dict.fromkeys(self.open[n].choice for n in live)
        ]

    def _goal(self, decoding: Belief, reading: Belief) -> Belief:
        a, b = self.decode_share, 1 - self.decode_share
        return Belief(
            a * decoding.mean + b * reading.mean, a**2 * decoding.covariance + b**2 * reading.covariance
        )

    def _worst_gains(self, decoding: Belief, reading: Belief) -> Array:
        """Return each option's gain in decoding or in a whole turn, whichever is less."""
        shares = []  # of a turn's time, for reading
        for sample in (sample for _, launch in self.launches for sample in launch):
            parts = turn_parts(sample, self.lab.metric.answer_tokens)
            if sample.timed and sample.decode_tps and parts:
                reading_s, tokens = parts
                shares.append(reading_s / (reading_s + tokens / sample.decode_tps))
        share = fmean(shares) if shares else 0
        drawn, read = (np.exp(belief.less(-CAUTION)[: len(self.open)]) for belief in (decoding, reading))
        worst: Array = np.minimum(drawn, 1 / (share / read + (1 - share) / drawn))
        return worst

    def best(self, score: Score, caution: float = CAUTION) -> Taken:
        """Where decoding is the objective and does not lose, the speed of prompts decides."""
        decoding, reading = self.beliefs(score)
        goal, prompts = (belief.less(caution) for belief in (self._goal(decoding, reading), reading))
        passes_guard = self._worst_gains(decoding, reading) >= (1 - MOST_LOSS if self.is_guarded else 0)
        chosen = []
        doubted = {option for suspects in self._suspects() for option in suspects}
        for group in self._groups():
            group = [n for n in group if self.open[n] not in doubted and passes_guard[n]]
            top = max([0, *goal[group]])
            level = [n for n in group if goal[n] > top - NO_LOSS]
            pick = max(level, key=lambda n: prompts[n], default=None)
            if pick is not None and (top > NO_LOSS or prompts[pick] > CLEAR_PROMPT_GAIN):
                chosen.append(pick)
        chosen.sort(key=lambda n: -goal[n])
        while not self._is_sound(taken := tuple(self.open[n] for n in sorted(chosen))) and chosen:
            chosen.pop()
        return taken

    def lead(self, taken: Taken, other: Taken, score: Score) -> float:
        """Of one over the other, in logarithms of the objective, less one deviation."""
        goal, (mine, theirs) = self._goal(*self.beliefs(score)), self._rows([taken, other], [None, None])
        row = mine - theirs
        return float(row @ goal.mean - math.sqrt(max(0, row @ goal.covariance @ row)))

    def _is_sound(self, taken: Taken) -> bool:
        """Options may rule one another out, or make one another idle."""
        if any(set(failed) <= set(taken) for failed in self._failed):
            return False
        config = self.config(taken)
        candidate = self.space.candidate(config)
        is_idle = any(option.choice in TABLE and idle_reason(option.choice, candidate) for option in taken)
        return not (config.obstacle or is_idle or self.lab.is_out(config))

    def most_telling(self, score: Score) -> tuple[float, Taken]:
        """The next launch, and how much it is expected to add to the pick, in logarithms."""
        decoding, reading = self.beliefs(score)
        # An option that plainly hurts would only hide what the others in its launch do.
        hurts = self._goal(decoding, reading).less(-CLEAR) < 0
        groups = [
            [n for n in own if not (hurts[n] and self._launches_with(self.open[n]))] for own in self._groups()
        ]
        if not (groups := list(filter(None, groups))):
            return 0, ()
        rng = random.Random(len(self.launches) + len(self._failed))
        singles = [(n,) for group in groups for n in group]
        drawn = (tuple(rng.choice(g) for g in groups if rng.random() < 0.5) for _ in range(MOST_DESIGNS))
        designs = [tuple(self.open[n] for n in sorted(one)) for one in dict.fromkeys([(), *singles, *drawn])]
        # Half of a failure's suspects at a time, so that the culprit is soon found.
        designs = [
            d
            for d in designs
            if all(len(set(d) & set(own)) <= max(1, len(own) // 2) for own in self._suspects())
        ]
        rows = self._rows(designs, repeat(self.launches[-1][1][0].host if self.launches else None))
        weights = (self.decode_share, max(1 - self.decode_share, PROMPT_WEIGHT))
        means = weights[0] * decoding.mean + weights[1] * reading.mean
        parts = [
            weight * belief.shifts(rows, self.noise)
            for weight, belief in zip(weights, (decoding, reading), strict=True)
        ]
        shifts = np.copysign(np.hypot(*parts), sum(parts))
        rises = sum(worth(np.append(means[g], 0), np.pad(shifts[:, g], ((0, 0), (0, 1)))) for g in groups)
        ranked = sorted(zip(np.asarray(rises).tolist(), designs, strict=True), key=lambda pair: -pair[0])
        return next((pair for pair in ranked if self._is_sound(pair[1])), (0, ()))

    def _launches_with(self, option: Option) -> int:
        return sum(option in taken for taken, _ in self.launches)

    def unchecked(self, score: Score) -> Taken | None:
        """Return a launch that checks what rests on too little.

        That is an option with one launch, which may have been disturbed; and then the best options together,
        whose effects need not add up.
        """
        once = [one for one in self.open if one not in self.dead and self._launches_with(one) == 1]
        packed = tuple({option.choice: option for option in reversed(once)}.values())
        designs = [packed, *((option,) for option in once)] if once else []
        if (best := self.best(score)) and all(set(best) != set(taken) for taken, _ in self.launches):
            designs.append(best)
        return next(filter(self._is_sound, designs), None)

    def weights(self, taken: Taken) -> list[float]:
        """How much each launch says about the speed with these options. They add up to 1."""
        prior, seen = self._prior(of_decoding=True), self._seen()
        wanted = self._rows([taken], [self.launches[-1][1][0].host])
        kernel = seen @ prior.covariance @ seen.T + self.noise**2 * np.eye(len(seen))
        shares = np.linalg.solve(kernel, seen @ prior.covariance @ wanted[0]).clip(1e-6)
        return list(shares / shares.sum())

    def costs(self, taken: Taken) -> Costs:
        if not self.launches:
            return {}
        return blended(
            zip(self.weights(taken), (measured_costs(launch) for _, launch in self.launches), strict=True)
        )

    def plain_speeds(self, taken: Taken) -> dict[str, tuple[float, float]]:
        """As `log_speeds`, for a launch with these options and no speculation."""
        beliefs, seen = self.beliefs(lambda _: 1), self._seen()
        wanted = self._rows([taken], [self.launches[-1][1][0].host])[0] if self.launches else seen
        moved = defaultdict(list)
        for row, (_, launch) in zip(seen, self.launches, strict=True):
            for prompt, speeds in log_speeds(launch, self.objective).items():
                moved[prompt].append(
                    [speed + (wanted - row) @ one.mean for speed, one in zip(speeds, beliefs, strict=True)]
                )
        return {prompt: (fmean(s[0] for s in own), fmean(s[1] for s in own)) for prompt, own in moved.items()}

    def changes(self, score: Score) -> list[Change]:
        """What is shown as measured must not rest on the assumption that an option has no effect."""
        goal, found = self._goal(*self.beliefs(score, doubts_all=True)), []
        for n, option in enumerate(self.open):
            if option in self.dead:
                found.append(Change(change=str(option), verdict=self.dead[option]))
            elif count := self._launches_with(option):
                low, gain, high = (math.exp(goal.less(-z)[n]) for z in (-1.96, 0, 1.96))
                verdict = "helps" if low > 1 else "hurts" if high < 1 else "no_difference"
                found.append(
                    Change(
                        change=str(option),
                        verdict=verdict,
                        rounds=count,
                        gain=gain,
                        gain_low=low,
                        gain_high=high,
                    )
                )
        return found
