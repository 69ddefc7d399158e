"""Looking for a leader: the launches of a search, up to where a confirmation takes over.

What it has learnt is in the samples and in the stored designs, so a resumed run takes up from those.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from statistics import fmean

from mtptune.core.findings import Finding
from mtptune.flags.tables.settings import Settings
from mtptune.sweep.measure.config import Config
from mtptune.sweep.replay.costs import Costs, assumed_costs, measured_costs
from mtptune.sweep.replay.predictor import Predictor, drafting_of
from mtptune.sweep.runs.result import Change
from mtptune.sweep.samples.objective import Metric, Objective
from mtptune.sweep.samples.sample import CONFIRM, CONTROL, RECORD, Sample, grouped
from mtptune.sweep.steps import edge, full_context
from mtptune.sweep.steps.caveats import untried_speculation
from mtptune.sweep.steps.confirmation import EVERY_WORKLOAD
from mtptune.sweep.steps.finals import Contest, Finals
from mtptune.sweep.steps.guard import LARGE_LOSS
from mtptune.sweep.steps.replaying import predictor_for
from mtptune.sweep.steps.space import Space, StoredConfig, engine_of
from mtptune.sweep.steps.stages import SPECULATION
from mtptune.sweep.strategies.search import recording
from mtptune.sweep.strategies.search.choices import lighter
from mtptune.sweep.strategies.search.drafting_space import families, is_usual
from mtptune.sweep.strategies.search.pairing import steadied
from mtptune.sweep.strategies.search.settings_model import (
    CLEAR,
    Design,
    Score,
    SettingsModel,
    Taken,
    design_samples,
    launch_design,
    log_speeds,
)
from mtptune.sweep.strategies.search.speculation import CLEAR_GAIN, Speculation

FIRST_DESIGNS = 2  # launches on settings, besides the proposal's, before a first answer is confirmed
MOST_DESIGNS, MOST_DRAFTINGS = 40, 12  # guesses
# What a launch must be expected to add to the pick, in logarithms. After a first answer it takes more,
# unless the budget says that the user has time to spare.
LEAST_WORTH, HURRIED_WORTH = 0.003, 0.01
UNHURRIED_S = 3600  # a guess
DRAFTING_WORTH = 0.01
WORTH_CONFIRMING = 0.02  # in logarithms, over an answer that is confirmed already
REPLAY_DOUBT = 0.03  # in logarithms: the ranking moves by this much with the noise in the costs of passes
MOST_LIGHTENINGS = 3  # a guess
MOST_REFITS = 3  # each costs a launch and a long prompt; a guess


def drafting_families(space: Space, config: Config, objective: Objective) -> list[Settings]:
    """A drafter never speeds up the reading of a prompt."""
    is_idle = objective == Objective.PREFILL and not space.fixed.stages
    return [] if is_idle else families(space, engine_of(config))


@dataclass
class Look:
    finals: Finals
    starts: list[Config]
    seeds: Sequence[Settings]

    def __post_init__(self) -> None:
        self.lab, self.space, self.baseline = self.finals.lab, self.finals.space, self.finals.baseline
        self.objective = self.lab.metric.objective
        self.recorded = self.lab.of(self.baseline, RECORD)
        self.decode_share = _decode_share(self.recorded, self.lab.metric)
        self.has_lead = True
        self._scores: dict[tuple[Config, int], Score] = {}
        self._predictors: dict[str, Predictor] = {}
        self._speculations: dict[tuple[object, ...], Speculation] = {}
        drafting = [
            s for s in self.lab.samples if s.stage == SPECULATION and s.settings.get("spec", "none") != "none"
        ]
        self.launched = {
            self._config_of(own[0]): steadied(self.lab, own, self.baseline)
            for own in grouped(drafting, attrgetter("config")).values()
            if own[0].reason != CONTROL
        }

    def first(self) -> Contest:
        """Return whom to confirm after a few launches; nobody, if none of them has shown a lead."""
        self._try_speculation()
        self._vary_settings(FIRST_DESIGNS - len(self._designs()), LEAST_WORTH)
        speculation = self._settle()
        return self._contest(speculation) if self._lead(speculation) > CLEAR_GAIN else Contest(finalists=[])

    def wider(self, earlier: Contest, winner: Config) -> Contest:
        """Try what has been left out. Return the earlier contest, unless there is a clearly better leader."""
        self.has_lead = bool(earlier.finalists)
        if not self.lab.stages.get("base", StoredConfig):
            vars(self).pop("model", None)  # there may be time for the starts now
        self._try_speculation()
        is_unhurried = self.lab.budget.total_s > UNHURRIED_S
        self._vary_settings(MOST_DESIGNS, LEAST_WORTH if is_unhurried else HURRIED_WORTH, checks=True)
        speculation = self.speculation()
        for config in speculation.dropped_on_one_launch():
            if self._has_time(1):
                speculation.launch(config, self.baseline)
        leader = self.space.restored(earlier.finalists[0]) if earlier.finalists else None
        if leader and any(sample.stage.startswith(CONFIRM) for sample in self.lab.samples):
            is_better = self.lab.is_out(leader) or self._lead_over(leader) > WORTH_CONFIRMING
            if not (is_better and self._has_time(1)):
                return earlier
        return self._contest(self._settle(), None if winner == self.baseline else winner)

    def speculation(self) -> Speculation:
        """Return the speculation as it ranks with the best settings so far."""
        return self._speculation(self.model, self._best())

    def changes(self) -> list[Change]:
        return self.model.changes(self._score(self.model))

    def untried_speculation(self) -> list[Finding]:
        ranked = self.speculation().ranked
        unknown = [family.spec for family, own in ranked.items() if is_usual(family) and not own]
        return untried_speculation(self.lab, unknown)

    def left_out(self) -> list[Finding]:
        findings, model = self.untried_speculation(), self.model
        tried = {option for taken, _ in model.launches for option in taken} | model.dead.keys()
        untried = [str(option) for option in model.open if option not in tried]
        if untried and not self._has_time(2):
            message = f"The budget left no time to try: {'; '.join(untried)}."
            findings.append(Finding("budget-cut-search", "note", message, "A larger --budget tries them."))
        return findings

    @cached_property
    def model(self) -> SettingsModel:
        """Return the model of the settings, with every launch that has been chosen for it."""
        stages = self.lab.stages
        if stored := stages.get("base", StoredConfig):
            model = self._model(self.space.restored(stored))
        else:
            model = self._choose_base()
            if model.launches:
                stages.put("base", StoredConfig.of(model.base))
        for design in self._designs():
            model.launch(design.taken, self.baseline)
        return model

    def _designs(self) -> list[Design]:
        return list(self.lab.stages.under("design", Design).values())

    def _config_of(self, sample: Sample) -> Config:
        return self.space.restored(
            StoredConfig(id=sample.config, engine=sample.engine, settings=sample.settings)
        )

    def _has_time(self, launches: float) -> bool:
        """Return whether the budget covers these launches and a confirmation."""
        needed_s = launches * self.lab.launch_s(self.baseline)
        return self.lab.budget.spent_s + needed_s <= self.finals.search_end_s(has_lead=self.has_lead)

    def _families(self, config: Config) -> list[Settings]:
        return drafting_families(self.space, config, self.objective)

    def _predictor(self, config: Config) -> Predictor:
        engine = engine_of(config)
        if engine.name not in self._predictors:
            tokens = self.lab.metric.answer_tokens
            self._predictors[engine.name] = predictor_for(self.space, engine, self.lab.samples, tokens)
        return self._predictors[engine.name]

    def _try_speculation(self) -> None:
        """Launch the likeliest gain before anything else: each unknown drafter, or else replay's leader."""
        start, lab = self.starts[0], self.lab
        stored = lab.stages.get("base", StoredConfig)
        model = self.model if stored else self._model(start)
        predictor = self._predictor(start)
        drafters = recording.drafters_alone(self.space, start) if self._families(start) else []
        if drafters and predictor.has_tokens:
            if not lab.budget.starts_slowly:  # guessing takes a while, and lookups need not wait for it
                lookups = [family for family in self._families(start) if not family.drafters[-1].uses_model]
                self._launch_first_leader(self._speculation(model, (), lookups))
            for drafter in drafters:
                if self._has_time(0.5):
                    recording.guess(lab, drafter, predictor.recorded)
        speculation = self._speculation(model, ())
        for config in speculation.unknown():
            if (
                not config.obstacle
                and config not in self.launched
                and (not self.launched or self._has_time(1))
            ):
                speculation.launch(config, self.baseline, with_neighbours=self._has_time(4))
        self._launch_first_leader(self._speculation(model, ()))

    def _launch_first_leader(self, speculation: Speculation) -> None:
        if not self.launched:
            rise, config = speculation.most_telling()
            if rise >= DRAFTING_WORTH:
                speculation.launch(config, self.baseline)

    def _speculation(
        self, model: SettingsModel, taken: Taken, kinds: Sequence[Settings] | None = None
    ) -> Speculation:
        """It is kept while nothing is measured, since ranking takes a replay of every setting."""
        key = (model.base, taken, len(model.launches), len(self.lab.samples), kinds is None)
        if key not in self._speculations:
            self._speculations = {key: self._new_speculation(model, taken, kinds)}
        return self._speculations[key]

    def _new_speculation(
        self, model: SettingsModel, taken: Taken, kinds: Sequence[Settings] | None
    ) -> Speculation:
        plain, recorded = model.config(taken), log_speeds(self.recorded, self.objective)
        costs = model.costs(taken) or measured_costs(self.recorded)
        speculation = Speculation(
            self.lab,
            self.space,
            plain,
            self._families(plain) if kinds is None else kinds,
            self._predictor(plain),
            costs or assumed_costs(is_moe=self.space.model.is_moe),
            model.plain_speeds(taken) or recorded,
            self.decode_share,
            self.launched,
        )
        if self.finals.is_guarded:
            decoding, _ = self._plain_leads(speculation)
            speculation.allow(self.baseline, 0 if self.baseline.settings.stages else decoding)
        for seed in self.seeds if kinds is None else ():
            speculation.suggest(seed)
        return speculation

    def _plain_leads(self, speculation: Speculation) -> tuple[float, float]:
        """Return the log gains of the settings without speculation: in decoding, and in reading prompts."""
        mine, theirs = speculation.plain_speeds, log_speeds(self.recorded, self.objective)
        if not (shared := [prompt for prompt in theirs if prompt in mine]):
            return 0, 0
        decoding, reading = (fmean(mine[p][side] - theirs[p][side] for p in shared) for side in (0, 1))
        return decoding, reading

    def _lead(self, speculation: Speculation) -> float:
        """Return the leader's expected log gain over the baseline."""
        gain, leader = speculation.ranking()[0]
        decoding, reading = self._plain_leads(speculation)
        plain = self.decode_share * decoding + (1 - self.decode_share) * reading
        return plain + gain if leader.settings.stages else plain

    def _lead_over(self, earlier: Config) -> float:
        """Return what today's settings and speculation should add to an earlier leader's, less the doubt."""
        model, ranking = self.model, self.speculation().ranking()
        stored = self.lab.stages.get("leader's design", Design)
        lead = (
            model.lead(self._best(), stored.taken if stored else (), self._score(model))
            if model.launches
            else 0
        )
        drafting = drafting_of(earlier.settings)
        alike = (gain for gain, config in ranking if drafting_of(config.settings) == drafting)
        akin = (gain for gain, config in ranking if config.settings.spec == drafting.spec)
        return max(0, lead) + max(0, ranking[0][0] - next(alike, next(akin, 0)) - REPLAY_DOUBT)

    def _best(self) -> Taken:
        return self.model.best(self._score(self.model))

    def _score(self, model: SettingsModel) -> Score:
        """Return the gain of the best speculation at given costs, among those that lead at the base's."""
        if (key := (model.base, len(self.launched))) not in self._scores:
            ranked = self._speculation(model, ()).ranked.values()
            leaders = [one for own in ranked for one in own[:12:3]]
            self._scores[key] = partial(_best_gain, self._predictor(model.base), leaders)
        return self._scores[key]

    def _choose_base(self) -> SettingsModel:
        """Each start gets a launch, and the search goes on from the fastest."""
        models = [self._started(start) for start in self.starts if not start.obstacle]
        working = [model for model in models if model.launches]
        if len(working) > 1:
            return max(working, key=self._speed)
        usable = [model for model in models if not self.lab.is_out(model.base)]
        return next(iter(working or usable), None) or self._model(
            self.space.without_speculation(self.baseline)
        )

    def _model(self, base: Config) -> SettingsModel:
        model = SettingsModel(self.lab, self.space, base, self.decode_share, self.finals.is_guarded)
        if self.lab.is_out(base):
            return model
        # A recording is sent as tokens, and so says nothing of how chat requests use the cache.
        if log_speeds(self.recorded, self.objective) and not any(sample.turn for sample in self.recorded):
            model.adopt(self.baseline, self.recorded)
        own = design_samples(self.lab, self.baseline, 0, base)
        if log_speeds(own, self.objective):
            model.launches.append(((), own))
        return model

    def _started(self, start: Config) -> SettingsModel:
        lab = self.lab
        is_timed = start == self.baseline and not any(sample.turn for sample in self.recorded)
        for _ in range(0 if is_timed or not self._has_time(0.5) else MOST_LIGHTENINGS):
            start = edge.that_fits(lab, self.space, start, partial(launch_design, lab, self.baseline, 0))
            lab.failures.check_text(start, self.baseline)
            if not lab.is_out(start):
                break
            # Speculation that was launched with these settings is not to blame for their failure.
            for config in [config for config in self.launched if lab.is_out(config)]:
                del self.launched[config]
            start = lighter(self.space, start)
        return self._model(start)

    def _speed(self, model: SettingsModel) -> float:
        first = {prompt.id for prompt in recording.compared_prompts(self.lab)}
        speeds = [own for prompt, own in model.plain_speeds(()).items() if prompt in first]
        if not speeds:
            return -math.inf
        gain = self._score(model)(model.costs(()))
        decoding, reading = (fmean(own[side] for own in speeds) for side in (0, 1))
        return self.decode_share * (decoding + math.log(gain)) + (1 - self.decode_share) * reading

    def _vary_settings(self, most: int, least_worth: float, *, checks: bool = False) -> None:
        """With `checks`, no option is left with a single launch, and the best are launched together."""
        model = self.model
        for _ in range(most if model.launches else 0):
            if not self._has_time(1):
                return
            score = self._score(model)
            model.widen(model.best(score, CLEAR))
            rise, telling = model.most_telling(score)
            taken = telling if rise >= least_worth else None
            if taken is None and checks:
                taken = model.unchecked(score)
            if taken is None:
                return
            self.lab.stages.put(f"design/{len(self._designs())}", Design.of(taken))
            model.launch(taken, self.baseline)

    def _settle(self) -> Speculation:
        """Launch the speculation that should be best with the best settings, until that stands."""
        speculation, has_variants = self.speculation(), False
        for _ in range(MOST_DRAFTINGS):
            rise, config = speculation.most_telling()
            if rise < DRAFTING_WORTH and not has_variants:
                speculation.add_variants(speculation.ranking()[0][1])
                has_variants, (rise, config) = True, speculation.most_telling()
            if rise < DRAFTING_WORTH or not self._has_time(1):
                break
            speculation.launch(config, self.baseline)
        return speculation

    def _fill_cards(self, speculation: Speculation) -> tuple[Config, Config]:
        """Return the leader, and its fullest placement. The room that is found may pay for longer drafts."""
        lab, leader, tokens = self.lab, speculation.ranking()[0][1], self.finals.context_tokens
        end_s = self.finals.search_end_s() + full_context.reserve_s(lab, leader, tokens)
        fullest = edge.fullest(lab, self.space, leader, until_s=end_s)

        def holds(config: Config) -> bool:
            return full_context.survives(lab, config, tokens, within_s=end_s - lab.budget.spent_s)

        may_refit = leader.settings.stages and self.space.candidate(leader).uses_gpu
        for _ in range(MOST_REFITS if may_refit else 0):
            if not (self._has_time(3) and holds(fullest)):
                break
            speculation.leave_free(edge.needed_reserve_mib(lab, self.space, fullest))
            rival = speculation.ranking()[0][1]
            if drafting_of(rival.settings) == drafting_of(leader.settings) or not rival.settings.stages:
                break
            speculation.launch(rival, self.baseline)
            if speculation.ranking()[0][1] != rival:
                break
            if not holds(pressed := edge.fullest(lab, self.space, rival, until_s=end_s)):
                break
            leader, fullest = rival, pressed
        return leader, fullest

    def _contest(self, speculation: Speculation, holder: Config | None = None) -> Contest:
        self.lab.stages.put("leader's design", Design.of(self._best()))
        leader, fullest = self._fill_cards(speculation)
        ranking = [config for _, config in speculation.ranking()]
        # Should the leader fail: the best of each other kind, and then less and less that is untried.
        by_kind = {config.settings.spec: config for config in reversed(ranking)}
        others = [
            *sorted(by_kind.values(), key=ranking.index),
            speculation.plain,
            self.model.base,
            *self.starts,
        ]
        reads_slowly = self._plain_leads(speculation)[1] < math.log(1 - LARGE_LOSS)
        if leader.settings.stages and self.finals.is_guarded and reads_slowly:
            # The guard may turn down all that share these settings, and the speculation would go with them.
            drafting = drafting_of(leader.settings).given()
            others.insert(0, self.space.with_speculation(self.baseline, drafting.pop("spec"), **drafting))
        rivals: dict[Config, Sequence[str]] = {holder: EVERY_WORKLOAD} if holder else {}
        rivals |= {c: parts for c, parts in speculation.specialists(leader).items() if c not in rivals}
        best_first = [c for c in [fullest, *others] if c.settings.stages or not self.space.fixed.stages]
        return Contest.of(best_first, rivals)


def _best_gain(predictor: Predictor, draftings: Sequence[Settings], costs: Costs) -> float:
    predictions = (predictor.predict(one, costs) for one in draftings)
    return max([1, *(prediction.gain for prediction in predictions if prediction)])


def _decode_share(recorded: Sequence[Sample], metric: Metric) -> float:
    """Return how much of the objective is decoding, and not reading the prompt."""
    if metric.objective == Objective.PREFILL:
        return 0
    if metric.objective not in (Objective.LATENCY, Objective.TURN):
        return 1
    shares = [
        1 / (1 + sample.ttft_ms * sample.decode_tps / 1000 / metric.answer_tokens)
        for sample in recorded
        if sample.timed and sample.ttft_ms and sample.decode_tps
    ]
    return fmean(shares) if shares else 0.5
