"""Choosing the speculation: replay ranks it, and real launches correct the replay where it is wrong."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from operator import attrgetter
from statistics import fmean

import numpy as np

from mtptune.flags.tables.settings import PLACEMENT, SPEC_SETTINGS, Settings, needing
from mtptune.sweep.measure.block import Block, asks_of
from mtptune.sweep.measure.config import Config, describe, differences
from mtptune.sweep.measure.lab import Lab
from mtptune.sweep.measure.schedule import can_share
from mtptune.sweep.replay.costs import Costs
from mtptune.sweep.replay.predictor import Prediction, Predictor, drafting_of
from mtptune.sweep.runs.result import Change, Forecast
from mtptune.sweep.samples.sample import Sample, depth_slice, grouped, slices
from mtptune.sweep.samples.stats import drafted_any
from mtptune.sweep.steps import edge
from mtptune.sweep.steps.guard import MOST_LOSS, turn_parts
from mtptune.sweep.steps.race import SETTINGS_NOISE, expected_noise
from mtptune.sweep.steps.space import Space, engine_of, without_idle_drafting
from mtptune.sweep.steps.specialists import clear_leaders
from mtptune.sweep.steps.stages import SPECULATION
from mtptune.sweep.strategies.search import drafting_space
from mtptune.sweep.strategies.search.beliefs import Array, Belief, worth
from mtptune.sweep.strategies.search.choices import SMALLEST_UBATCH_FOR_ROOM, options, placement_gain, varied
from mtptune.sweep.strategies.search.pairing import steadied, with_baseline
from mtptune.sweep.strategies.search.recording import compared_prompts
from mtptune.sweep.strategies.search.settings_model import log_speeds

THRESHOLD = 0.75  # that is tried where replay cannot predict any; ik's default
FIRST_LENGTH = 4  # of a drafter that must be launched to be known; deep enough to see its acceptance fall
# How far a prediction may be out, in logarithms: from recorded tokens, from acceptance rates, and from
# nothing.
EXACT_SPREAD, RATE_SPREAD, BLIND_SPREAD = 0.04, 0.08, 0.35
VARIANT_SPREAD = 0.08  # of a drafter's place, output type or threshold; a guess
UNUSUAL_HANDICAP = 0.03  # in logarithms; a guess
CLEAR_GAIN = 0.02  # in logarithms; below it speculation is not worth its risks
MISSED = 2.5  # deviations between a launch and its prediction, beyond which its kind is only measured
CRAMPED = 0.02  # in logarithms: what the layers that a smaller micro-batch makes room for must gain
SHORTLIST = 8  # of each kind
LOSS_MARGIN = 0.02  # by which a prediction must clear the loss that is allowed


@dataclass(frozen=True)
class Entrant:
    config: Config
    prediction: Prediction | None  # None: only a launch can tell
    shift: float = 0  # in logarithms: for the layers that its memory takes off the GPU, and a handicap
    is_variant: bool = False

    @property
    def family(self) -> tuple[str | None, str | None]:
        return self.config.settings.spec, self.config.settings.draft_model

    @property
    def reader(self) -> tuple[object, ...] | None:
        """What decides how much its drafter slows the reading of prompts. None for lookups alone."""
        settings = self.config.settings
        models = [kind.name for kind in settings.drafters if kind.uses_model]
        return (*models, settings.draft_model, settings.drafter_on, settings.ubatch) if models else None


@dataclass
class Speculation:
    lab: Lab
    space: Space
    plain: Config
    families: Sequence[Settings]
    predictor: Predictor
    costs: Costs
    plain_speeds: Mapping[str, tuple[float, float]]
    decode_share: float
    launched: dict[Config, list[Sample]]  # shared by all stages of the search

    def __post_init__(self) -> None:
        names = self.lab.workloads.names
        self.parts = [*names, *map(depth_slice, self.lab.dealer.depths)]
        self.predicted = cache(lambda settings: self.predictor.predict(settings, self.costs))
        self._shortlist = cache(self._draw_up_shortlist)
        self.variants: list[Entrant] = []
        self._repeated: set[tuple[str | None, str | None]] = set()
        self.floors = np.full(len(self.parts), -np.inf)
        self.turn_floor = -math.inf  # in logarithms, over no speculation

    @cached_property
    def ranked(self) -> dict[Settings, list[Settings]]:
        """Each family's points that can be predicted, the best first."""

        def gain(settings: Settings) -> float | None:
            return prediction.gain if (prediction := self.predicted(settings)) else None

        every = {f: drafting_space.points(self.space, engine_of(self.plain), f, gain) for f in self.families}
        return {
            family: sorted(filter(gain, own), key=lambda one: -(gain(one) or 0))
            for family, own in every.items()
        }

    def _beside_plain(self, drafting: Settings) -> Config:
        values = {name: value for name, value in drafting.given().items() if name != "spec"}
        return self.space.with_speculation(self.plain, drafting.spec, **values)

    def config(self, drafting: Settings) -> Config:
        config = self._beside_plain(drafting)
        # The other settings were chosen without the drafter, whose memory a smaller micro-batch may pay for.
        is_cramped = placement_gain(self.space, config, self.plain) < -CRAMPED
        if is_cramped and self.decode_share == 1 and self.space.is_free("ubatch"):
            roomier = self.space.vary(config, ubatch=SMALLEST_UBATCH_FOR_ROOM)
            if placement_gain(self.space, roomier, config) > CRAMPED:
                return roomier
        return config

    def unknown(self) -> list[Config]:
        """For each drafter that cannot be predicted yet, the launch that would make it so."""
        alone = {
            f.model_copy(update={"spec": f.stages[-1] if not self.space.fixed.spec else f.spec}): None
            for f in self.families
            if f.drafters[-1].uses_model and not self.ranked[f]
        }
        return [
            self.config(one.model_copy(update={"draft_len": FIRST_LENGTH, "draft_p_min": 0.0}))
            for one in alone
        ]

    def launch(self, config: Config, reference: Config, *, with_neighbours: bool = False) -> None:
        """`with_neighbours`, other lengths and a threshold are timed too, where its process can do that."""
        lab, round_ = self.lab, len({sample.round for sample in self.launched.get(config, ())})

        def run(one: Config) -> None:
            neighbours = self._neighbours(one) if with_neighbours and not round_ else []
            configs = [one, *neighbours]
            block = Block(SPECULATION, round_, dict.fromkeys(configs, asks_of(compared_prompts(lab))))
            lab.run([with_baseline(lab, block, reference)])
            for tried in configs:
                lab.failures.check_text(tried, reference)
                self.launched[tried] = steadied(lab, lab.of(tried, SPECULATION), reference)

        fitting = edge.that_fits(lab, self.space, config, run)
        if fitting != config:
            self.leave_free(fitting.reserve_mib)

    def _neighbours(self, config: Config) -> list[Config]:
        length = config.settings.draft_len or 1
        if not can_share(config, config) or any(prompt.reuses_cache for prompt in self.lab.dealer.usual):
            return []
        others = [self.space.vary(config, draft_len=n) for n in (max(1, length // 2), 2 * length)]
        others.append(self._with_threshold(config))
        return [
            one
            for one in dict.fromkeys(others)
            if one not in (config, *self.launched) and can_share(config, one)
        ]

    def _with_threshold(self, config: Config) -> Config:
        return self.space.vary(config, draft_p_min=THRESHOLD, draft_len=2 * (config.settings.draft_len or 1))

    def leave_free(self, reserve_mib: float) -> None:
        """On each card, in all that is placed from now on."""
        self.plain = replace(self.plain, reserve_mib=reserve_mib)
        self._shortlist.cache_clear()

    def _draw_up_shortlist(self) -> list[Entrant]:
        entrants: list[Entrant] = []
        for family, ranked in self.ranked.items():
            # Besides the best: the best of each length, since that decides the memory, and of each workload.
            by_length = {(one.draft_len, one.ngram_len): one for one in reversed(ranked)}
            count = SHORTLIST if drafting_space.is_usual(family) else 1
            chosen = sorted(by_length.values(), key=ranked.index)[:count]
            if ranked and drafting_space.is_usual(family):
                predictions = {one: p for one in ranked if (p := self.predicted(one))}
                chosen += [
                    max(ranked, key=lambda one: predictions[one].by_slice.get(part, 0)) for part in self.parts
                ]
                chosen.append(max(ranked, key=lambda one: min(predictions[one].by_slice.values())))
            elif drafting_space.is_usual(family) or self.space.fixed.spec:
                alone = self.ranked.get(family.model_copy(update={"spec": family.stages[-1]}))
                chosen = [alone[0].model_copy(update={"spec": family.spec}) if alone else family]
            # A smaller micro-batch may read prompts too slowly, so the usual one stays in the running.
            configs = (make(one) for one in chosen for make in (self.config, self._beside_plain))
            entrants += map(self._entrant, dict.fromkeys(configs))
        return entrants

    def _entrant(self, config: Config) -> Entrant:
        shift = placement_gain(self.space, config, self.plain)
        handicap = UNUSUAL_HANDICAP * (not drafting_space.is_usual(config.settings))
        drafting = drafting_of(config.settings)
        prediction = self.predicted(drafting)
        if drafting.draft_p_min and not prediction:
            # Counts say nothing of a threshold, so it is taken to do as well as half the length without one.
            twin = drafting.model_copy(
                update={"draft_p_min": 0.0, "draft_len": (drafting.draft_len or 2) // 2}
            )
            if twin.draft_len and (of_twin := self.predicted(twin)):
                return Entrant(config, of_twin, shift - 0.3 * VARIANT_SPREAD, is_variant=True)
        changed = differences(config.settings, self._beside_plain(drafting).settings).keys()
        if changed & (set(needing("drafter")) - set(SPEC_SETTINGS)):
            doubt = VARIANT_SPREAD * (1.5 if "drafter_on" in changed else 0.3)
            return Entrant(config, prediction, shift - doubt, is_variant=True)
        if not prediction and len(drafting.stages) > 1:
            # Lookups that were not recorded are taken to add nothing to the drafter behind them.
            alone = self.predicted(
                without_idle_drafting(drafting.model_copy(update={"spec": drafting.stages[-1]}))
            )
            shift += math.log(alone.gain) if alone else 0
        return Entrant(config, prediction, shift - handicap)

    def suggest(self, shared: Settings) -> None:
        """Someone else's result joins in, if its kind can run here."""
        if any(family.spec == shared.spec for family in self.families):
            self.variants.append(self._entrant(self.config(drafting_of(shared))))

    def add_variants(self, leader: Config) -> None:
        """What changes the drafter alone, so that only a real launch shows it."""
        if not any(kind.uses_model for kind in leader.settings.drafters):
            return
        own = next(entrant for entrant in self.entrants if entrant.config == leader)
        found = options(self.space, leader, self.lab.metric.objective)
        configs = [varied(self.space, leader, [option]) for option in found if option.is_of_drafter]
        if own.prediction and not own.prediction.is_exact and not leader.settings.draft_p_min:
            configs.append(self._with_threshold(leader))
        self.variants += map(self._entrant, configs)

    @property
    def entrants(self) -> list[Entrant]:
        every = [*self.variants, *self._shortlist(), *map(self._entrant, filter(self._counts, self.launched))]
        first = {entrant.config: entrant for entrant in reversed(every)}
        return [entrant for entrant in reversed(first.values()) if not entrant.config.obstacle]

    def _counts(self, config: Config) -> bool:
        """Return whether it was launched with the present settings, or what a drafter makes of them."""
        own = {*SPEC_SETTINGS, *PLACEMENT, *needing("drafter"), "extra"}
        if config.engine != self.plain.engine:
            return False
        if differences(config.settings, self.plain.settings).keys() - own - {"batch", "ubatch"}:
            return False
        drafting = drafting_of(config.settings)
        sizes = attrgetter("settings.batch", "settings.ubatch")
        return sizes(config) in (sizes(self._beside_plain(drafting)), sizes(self.config(drafting)))

    def _as_objective(self, decoding: float, reading: float = 0) -> float:
        return -math.log(
            self.decode_share * math.exp(-decoding) + (1 - self.decode_share) * math.exp(-reading)
        )

    def _expected(self, entrant: Entrant) -> list[float]:
        gains = entrant.prediction.by_slice if entrant.prediction else {}
        usual = entrant.prediction.gain if entrant.prediction else 1
        return [self._as_objective(math.log(gains.get(part, usual))) + entrant.shift for part in self.parts]

    def _misses(self, entrant: Entrant) -> list[float] | None:
        """Return by how much it beat the prediction on each part.

        Of two launches the nearer one counts, or without a prediction the faster, as disturbances only slow.
        """
        launches = grouped(self.launched.get(entrant.config, []), attrgetter("round")).values()
        found = filter(None, (self._launch_misses(entrant, own) for own in launches))
        if entrant.prediction is None:
            return max(found, key=fmean, default=None)
        return min(found, key=lambda misses: abs(fmean(misses)), default=None)

    def _launch_misses(self, entrant: Entrant, launch: Sequence[Sample]) -> list[float] | None:
        prediction, seen = entrant.prediction, log_speeds(launch, self.lab.metric.objective)
        by_part, idle = defaultdict(list), []
        for sample in launch:
            prompt = sample.prompt or ""
            if (speeds := seen.get(prompt)) and (plain := self.plain_speeds.get(prompt)):
                foreseen = prediction.by_prompt.get(prompt, prediction.gain) if prediction else 1
                gain = self._as_objective(speeds[0] - plain[0], speeds[1] - plain[1])
                miss = gain - self._as_objective(math.log(foreseen)) - entrant.shift
                for part in slices(sample.workload, sample.at_depth):
                    by_part[part].append(miss)
                if not sample.drafted:
                    idle.append(miss)
        if not by_part:
            return None
        # A lookup that finds nothing costs nothing, so such answers show the effect of the launch.
        is_lookup = not any(kind.uses_model for kind in entrant.config.settings.drafters)
        launch_effect = fmean(idle) if idle and is_lookup and self.decode_share == 1 else 0
        usual = fmean(chain(*by_part.values()))
        return [fmean(by_part.get(part, [usual])) - launch_effect for part in self.parts]

    @property
    def _noise(self) -> float:
        return expected_noise(self.lab, SETTINGS_NOISE)

    def _spreads(self, entrants: Sequence[Entrant]) -> list[float]:
        """A kind whose launch was an outlier from its prediction is from then on as good as unknown."""
        usual = [
            BLIND_SPREAD if not e.prediction else EXACT_SPREAD if e.prediction.is_exact else RATE_SPREAD
            for e in entrants
        ]
        outliers = {
            entrant.family
            for entrant, spread in zip(entrants, usual, strict=True)
            if (misses := self._misses(entrant))
            and not entrant.is_variant
            and abs(self._mix(np.array(misses))) > MISSED * math.hypot(spread, self._noise)
        }
        return [
            BLIND_SPREAD if e.family in outliers else spread
            for e, spread in zip(entrants, usual, strict=True)
        ]

    def _mix(self, gains: Array) -> Array:
        mixed: Array = gains[..., : len(self.lab.workloads.names)].mean(axis=-1)
        return mixed

    def _belief(self) -> tuple[list[Entrant], Belief]:
        """Errors are shared within a kind, and the more so between like lengths."""
        entrants = self.entrants
        spreads = np.array(self._spreads(entrants))
        lengths = np.log2(
            [[e.config.settings.draft_len or 1, e.config.settings.ngram_len or 1] for e in entrants]
        ).reshape(-1, 2)
        nearness = np.exp(-((lengths[:, None] - lengths) ** 2).sum(axis=2) / 2)
        kin = np.array([[a.family == b.family for b in entrants] for a in entrants], float).reshape(
            nearness.shape
        )
        own = np.diag([VARIANT_SPREAD**2 * entrant.is_variant for entrant in entrants]).reshape(
            nearness.shape
        )
        expected = np.array([self._expected(entrant) for entrant in entrants]).reshape(-1, len(self.parts))
        prior = Belief(expected, np.outer(spreads, spreads) * kin * (0.7 + 0.3 * nearness) + own)
        misses = {n: miss for n, entrant in enumerate(entrants) if (miss := self._misses(entrant))}
        seen = expected[list(misses)] + np.array(list(misses.values())).reshape(-1, len(self.parts))
        return entrants, prior.after(np.eye(len(entrants))[list(misses)], seen, self._noise)

    def allow(self, baseline: Config, lead: float) -> None:
        """Set how low a workload, a depth and a turn may go.

        `lead` is of the other settings over the baseline's.
        """
        least = math.log(1 - MOST_LOSS) - max(0, lead / 2)
        theirs = self._expected(Entrant(baseline, self.predicted(drafting_of(baseline.settings))))
        self.floors = np.array(theirs) + least + LOSS_MARGIN
        # A baseline with a drafter of its own pays for reading prompts twice as well.
        if not any(kind.uses_model for kind in baseline.settings.drafters):
            self.turn_floor = least - self._noise

    def _turn_gain(self, entrant: Entrant, gain: float, launches: Sequence[Sample]) -> float:
        """Return the log gain of a turn over no speculation, were prompts read as in `launches`."""
        if self.decode_share < 1:  # then `gain` is not of decoding alone
            gain = math.log(entrant.prediction.gain) if entrant.prediction else gain
        gains = []
        for sample in launches:
            parts = turn_parts(sample, self.lab.metric.answer_tokens)
            plain = self.plain_speeds.get(sample.prompt or "")
            if sample.timed and sample.ttft_ms and parts and plain:
                (reading_s, tokens), (decoding, reading) = parts, plain
                plain_reading_s = reading_s * math.exp(-reading) / sample.ttft_ms
                plain_drawing_s = tokens * math.exp(-decoding)
                turn_s = reading_s + plain_drawing_s * math.exp(-gain)
                gains.append(math.log((plain_reading_s + plain_drawing_s) / turn_s))
        return fmean(gains) if gains else 0

    def _keep_turns(self, entrants: Sequence[Entrant], gains: Array) -> list[bool]:
        """Return for each whether its gain pays for the time that its drafter was seen to add to prompts."""
        launches: dict[object, list[Sample]] = defaultdict(list)
        for entrant in entrants:
            launches[entrant.reader] += self.launched.get(entrant.config, [])
        return [
            entrant.reader is None
            or self._turn_gain(entrant, gain, launches[entrant.reader]) >= self.turn_floor
            for entrant, gain in zip(entrants, gains, strict=True)
        ]

    def _scores(self, entrants: Sequence[Entrant], belief: Belief) -> Array:
        """Minus infinity for what cannot win."""
        is_idle = {
            e.family
            for e in entrants
            if (own := self.launched.get(e.config)) and not drafted_any(own) and any(s.tokens for s in own)
        }
        failed = {
            e.family
            for e in entrants
            if self.lab.is_out(e.config) and not e.is_variant and not edge.ran_out(self.lab, e.config)
        }
        is_fit = [not (self.lab.is_out(e.config) or e.family in is_idle | failed) for e in entrants]
        slack = np.sqrt(np.diag(belief.covariance).clip(0)) * [not e.prediction for e in entrants]
        slack += [self._noise * (e.config in self.launched) for e in entrants]  # one answer is no proof
        holds = (belief.mean + slack[:, None] >= self.floors).all(axis=1)
        gains = self._mix(belief.mean)
        keeps_turns = np.array(self._keep_turns(entrants, gains), bool)
        return np.where(holds & keeps_turns & np.array(is_fit, bool), gains, -np.inf)

    def ranking(self) -> list[tuple[float, Config]]:
        """With each one's gain in logarithms. No speculation is among them, unless the user fixed a kind."""
        entrants, belief = self._belief()
        scored = [
            (float(score), e.config)
            for score, e in zip(self._scores(entrants, belief), entrants, strict=True)
        ]
        if self.space.fixed.stages and all(score == -math.inf for score, _ in scored):
            scored = [
                (float(gain), e.config)
                for gain, e in zip(self._mix(belief.mean), entrants, strict=True)
                if not self.lab.is_out(e.config)
            ]
        fallback = [] if self.space.fixed.stages and scored else [(CLEAR_GAIN, self.plain)]
        return sorted(
            (pair for pair in [*fallback, *scored] if pair[0] > -math.inf), key=lambda pair: -pair[0]
        )

    def most_telling(self) -> tuple[float, Config]:
        """The next launch, and what it is expected to add. A leader is always launched once."""
        leader = self.ranking()[0][1]
        if leader != self.plain and leader not in self.launched:
            return math.inf, leader
        entrants, belief = self._belief()
        for entrant, spread in zip(entrants, self._spreads(entrants), strict=True):
            # Against an exact replay, one launch is likelier to be the one that is wrong.
            is_outlier = entrant.prediction and entrant.prediction.is_exact and spread == BLIND_SPREAD
            rounds = {sample.round for sample in self.launched.get(entrant.config, ()) if sample.timed}
            if is_outlier and len(rounds) == 1 and entrant.family not in self._repeated:
                self._repeated.add(entrant.family)
                return math.inf, entrant.config
        scores = self._scores(entrants, belief)
        if not (
            new := [
                n for n, e in enumerate(entrants) if scores[n] > -np.inf and e.config not in self.launched
            ]
        ):
            return 0, leader
        shifts = belief.shifts(np.eye(len(entrants))[new], self._noise)
        rises = worth(np.append(scores, CLEAR_GAIN), np.pad(shifts, ((0, 0), (0, 1))))
        return float(rises.max()), entrants[new[int(rises.argmax())]].config

    def dropped_on_one_launch(self) -> list[Config]:
        """Return the launch of each kind that lost on one alone, which no exact replay bears out."""
        leader, found = self.ranking()[0][1], dict[object, list[Entrant]]()
        for entrant in self.entrants:
            if (own := self.launched.get(entrant.config)) and not entrant.is_variant and drafted_any(own):
                found.setdefault(entrant.family, []).append(entrant)
        return [
            entrants[0].config
            for entrants in found.values()
            if len({sample.launch for one in entrants for sample in self.launched[one.config]}) == 1
            and not any(
                one.config == leader or (one.prediction and one.prediction.is_exact) for one in entrants
            )
        ]

    def specialists(self, winner: Config) -> dict[Config, list[str]]:
        """Those expected to lead the winner clearly on a workload or at a depth, the largest leads first."""
        entrants, belief = self._belief()
        gains = {self.plain: np.zeros(len(self.parts))} if not self.space.fixed.stages else {}
        gains |= {
            e.config: own
            for e, own in zip(entrants, belief.mean, strict=True)
            if not self.lab.is_out(e.config)
            and (e.prediction or drafted_any(self.launched.get(e.config, [])))
        }
        by_part = {
            part: {config: float(own[n]) for config, own in gains.items()}
            for n, part in enumerate(self.parts)
        }
        return clear_leaders(self.lab, by_part, winner)

    def surface(self) -> list[Forecast]:
        """Each usual kind along each of its settings, through its best point and those that were launched."""
        measured = {
            drafting_of(e.config.settings): e.prediction.gain * math.exp(self._mix(np.array(misses)))
            for e in self.entrants
            if e.prediction and not e.is_variant and (misses := self._misses(e)) and self.decode_share == 1
        }
        shown = dict.fromkeys(measured)
        for family, ranked in self.ranked.items():
            anchors = [
                *ranked[:1],
                *(
                    one
                    for one in measured
                    if (one.spec, one.draft_model) == (family.spec, family.draft_model)
                ),
            ]
            is_whole = drafting_space.is_usual(family) and len(family.stages) == 1
            shown |= dict.fromkeys(
                one
                for one in ranked
                if is_whole
                or any(len(differences(one, a)) <= drafting_space.is_usual(family) for a in anchors)
            )
        return [
            Forecast(
                settings=one.given(),
                gain=prediction.gain,
                by_workload={
                    name: prediction.by_slice[name]
                    for name in self.lab.workloads.names
                    if name in prediction.by_slice
                },
                measured_gain=measured.get(one),
            )
            for one in shown
            if (prediction := self.predicted(one))
        ]

    def changes(self) -> list[Change]:
        """What each real launch showed, over the same settings without speculation."""
        found = []
        for entrant in self.entrants:
            changed = differences(entrant.config.settings, self.plain.settings)
            words = describe({name: value for name, value in changed.items() if value is not None})
            if self.lab.is_out(entrant.config):
                found.append(Change(change=words, verdict="failed"))
            elif (own := self.launched.get(entrant.config)) and not drafted_any(own):
                found.append(Change(change=words, verdict="no_effect"))
            elif misses := self._misses(entrant):
                gain = math.exp(self._mix(np.array(self._expected(entrant)) + misses))
                found.append(Change(change=words, verdict="unconfirmed", rounds=1, gain=gain))
        # A launch under earlier settings gives no gain over these, but still shows what does not work.
        for config, own in self.launched.items():
            is_out = self.lab.is_out(config)
            if own and not self._counts(config) and (is_out or not drafted_any(own)):
                words = describe(drafting_of(config.settings).given())
                found.append(Change(change=words, verdict="failed" if is_out else "no_effect"))
        return list(dict.fromkeys(found))
