"""The search: record once, replay speculation, model the other settings, and confirm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from mtptune.core.findings import Finding
from mtptune.flags.tables.settings import Settings, needing
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.plan import Step
from mtptune.sweep.measure.session import Session
from mtptune.sweep.replay.costs import Costs, assumed_costs, measured_costs
from mtptune.sweep.replay.predictor import Predictor, drafting_of
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.objective import Metric, Objective
from mtptune.sweep.samples.sample import GUESS, RECORD, Sample
from mtptune.sweep.steps import concurrency, edge, finalists, full_context
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.steps.caveats import untried_speculation
from mtptune.sweep.steps.confirm import EVERY_WORKLOAD, Confirmation
from mtptune.sweep.steps.guard import LARGE_LOSS, set_guard
from mtptune.sweep.steps.replaying import predictor_for
from mtptune.sweep.steps.space import Space, engine_of
from mtptune.sweep.steps.stages import DESIGN, EDGE, SPECULATION
from mtptune.sweep.strategies.search import recording
from mtptune.sweep.strategies.search.choices import lighter, options
from mtptune.sweep.strategies.search.drafting_space import families, is_usual
from mtptune.sweep.strategies.search.settings_model import (
    CLEAR,
    Score,
    SettingsModel,
    Taken,
    log_speeds,
)
from mtptune.sweep.strategies.search.speculation import Speculation

FIRST_DESIGNS = 3  # launches on settings, besides the proposal's, before a first answer is confirmed
MOST_DESIGNS, MOST_DRAFTINGS = 40, 12  # guesses
# What a launch must be expected to add to the pick, in logarithms. After a first answer it takes more,
# unless the budget says that the user has time to spare.
LEAST_WORTH, HURRIED_WORTH = 0.003, 0.01
UNHURRIED_S = 3600  # a guess
DRAFTING_WORTH = 0.01
WORTH_CONFIRMING = 0.01  # in logarithms, over an answer that is confirmed already
MOST_LIGHTENINGS = 3  # a guess
MOST_REFITS = 3  # each costs a launch and a long prompt; a guess


@dataclass
class Search:
    space: Space
    objective: Objective = Objective.DECODE
    seeds: Sequence[Settings] = ()
    crowds: Sequence[int] = ()
    allows_loss: bool = False

    def plan(self) -> list[Step]:
        starts = self.starts()
        kinds = [family for family in self.families(starts[0]) if is_usual(family)]
        choices = dict.fromkeys(option.choice for option in options(self.space, starts[0], self.objective))
        likely = self.space.with_speculation(starts[0], kinds[0].spec) if kinds else starts[0]
        choices |= dict.fromkeys(
            o.choice for o in options(self.space, likely, self.objective) if o.is_of_drafter
        )
        drafters = recording.drafters_alone(self.space, starts[0]) if kinds else []
        unknown = sum(len(f.stages) == 1 and f.drafters[0].uses_model for f in kinds) - len(drafters)
        steps = [
            Step(RECORD, f"{self.space.baseline.label}, whose answers are kept for replay", 1),
            Step(GUESS, ", ".join(config.label for config in drafters), len(drafters)),
            Step(
                DESIGN,
                ", ".join([*(config.label for config in starts), *choices]),
                len(starts) + min(FIRST_DESIGNS, len(choices)),
            ),
            Step(
                SPECULATION,
                ", ".join(dict.fromkeys(str(f.spec) for f in kinds)),
                bool(kinds) + max(0, unknown),
            ),
            Step(EDGE, "more layers on the GPU, at a full context", 4 * bool(self.space.shifted(likely, 1))),
            *finalists.STEPS,
            *concurrency.plan(self.crowds),
        ]
        return [step for step in steps if step.launches]

    def starts(self) -> list[Config]:
        """Without speculation: each build's proposal, then shared results, then the user's own command."""
        space, first = self.space, self.space.engines[0]
        plain = {"spec": "none"} | dict.fromkeys(needing("speculation"))
        starts = [space.config(engine, space.plain(engine)) for engine in space.engines]
        starts += [space.config(first, space.proposed(first, **seed.given() | plain)) for seed in self.seeds]
        if typed := space.typed_baseline:
            starts.append(space.with_speculation(typed, "none") if typed.settings.stages else typed)
        return list(dict.fromkeys(map(space.without_speculation, starts)))

    def families(self, config: Config) -> list[Settings]:
        """A drafter never speeds up the reading of a prompt."""
        is_idle = self.objective == Objective.PREFILL and not self.space.fixed.stages
        return [] if is_idle else families(self.space, engine_of(config))

    def run(self, session: Session) -> Result:
        set_guard(session, allows_loss=self.allows_loss)
        session.launches_left = sum(step.launches for step in self.plan())
        recording.define_stages(session)
        starts = self.starts()
        stand_ins = [*starts, *list(edge.retreats(self.space, starts[0]))[1::2]]
        baseline = working_baseline(session, RECORD, [self.space.baseline, *stand_ins])
        session.expect_cost(baseline, recording.launch_s(session, baseline))
        return _Run(self, session, baseline, starts).result()


@dataclass
class _Run:
    search: Search
    session: Session
    baseline: Config
    starts: list[Config]

    def __post_init__(self) -> None:
        self.space, session = self.search.space, self.session
        self.tokens = self.space.context_tokens
        self.keep_s = concurrency.reserve_s(session, self.search.crowds)
        self.later_worth = LEAST_WORTH if session.limits.budget_s > UNHURRIED_S else HURRIED_WORTH
        self.launched: dict[Config, list[Sample]] = {}
        self._scores: dict[tuple[Config, int], Score] = {}
        self.predictors: dict[str, Predictor] = {}
        self.recorded = session.of(self.baseline, RECORD)
        self.decode_share = _decode_share(self.recorded, session.metric)

    def result(self) -> Result:
        session = self.session
        self._guess()
        model = self._choose_base()
        self._learn_drafters(model)
        self._vary_settings(model, FIRST_DESIGNS, LEAST_WORTH)
        speculation, taken = self._settle(model)
        outcome = self._confirm(model, speculation)
        if self._worth_more(model):
            session.publish(self._result(outcome, model, speculation))
            self._vary_settings(model, MOST_DESIGNS, self.later_worth)
            score = self._score(model)
            if model.lead(model.best(score), taken, score) > WORTH_CONFIRMING and self._has_time(1):
                second, _ = self._settle(model)
                later = self._confirm(model, second, holder=outcome.best())
                if later.best() != self.baseline or outcome.best() == self.baseline:
                    outcome, speculation = later, second
        self._say_what_was_left(model, speculation)
        drafters = [outcome.best(), *(config for _, config in speculation.ranking())]
        crowds = concurrency.compare(session, self.space, drafters, self.search.crowds)
        return self._result(outcome, model, speculation).model_copy(update={"concurrency": crowds})

    def _result(self, outcome: Confirmation, model: SettingsModel, speculation: Speculation) -> Result:
        return Result(
            **outcome.fields(),
            changes=[*speculation.changes(), *model.changes(self._score(model))],
            surface=speculation.surface(),
            context_tested_tokens=full_context.tested_tokens(self.session, outcome.best()),
        )

    def _has_time(self, launches: float) -> bool:
        """For these, and then for a confirmation."""
        session = self.session
        end_s = finalists.search_end_s(session, self.baseline, self.tokens) - self.keep_s
        return session.spent_s + launches * session.cost_s(self.baseline) <= end_s

    def _predictor(self, config: Config) -> Predictor:
        engine = engine_of(config)
        if engine.name not in self.predictors:
            self.predictors[engine.name] = predictor_for(
                self.space, engine, self.session.samples, self.session.metric.answer_tokens
            )
        return self.predictors[engine.name]

    def _guess(self) -> None:
        predictor = self._predictor(self.starts[0])
        if predictor.has_tokens and self.search.families(self.starts[0]):
            for drafter in recording.drafters_alone(self.space, self.starts[0]):
                if self._has_time(0.5):
                    recording.guess(self.session, drafter, predictor.recorded)

    def _speculation(self, model: SettingsModel, taken: Taken) -> Speculation:
        plain = model.config(taken)
        costs = (
            model.costs(taken)
            or measured_costs(self.recorded)
            or assumed_costs(is_moe=self.space.model.is_moe)
        )
        speeds = model.plain_speeds(taken) or log_speeds(self.recorded, self.search.objective)
        families = self.search.families(plain)
        return Speculation(
            self.session,
            self.space,
            plain,
            families,
            self._predictor(plain),
            costs,
            speeds,
            self.decode_share,
            self.launched,
        )

    def _score(self, model: SettingsModel) -> Score:
        """The gain of the best speculation at given costs, among those that lead at the base's."""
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
        usable = [model for model in models if not self.session.is_out(model.base)]
        return next(iter(working or usable), None) or self._model(
            self.space.without_speculation(self.baseline)
        )

    def _model(self, base: Config) -> SettingsModel:
        model = SettingsModel(self.session, self.space, base, self.decode_share)
        # A recording is sent as tokens, and so says nothing of how chat requests use the cache.
        if log_speeds(self.recorded, self.search.objective) and not any(
            sample.turn for sample in self.recorded
        ):
            model.adopt(self.baseline, self.recorded)
        return model

    def _started(self, start: Config) -> SettingsModel:
        session = self.session
        launch = partial(session.measure, DESIGN, 0)
        if start == self.baseline and not any(sample.turn for sample in self.recorded):
            return self._model(start)
        # One launch with speculation is worth more than any other, so time is kept for it.
        for _ in range(MOST_LIGHTENINGS * self._has_time(0.5 + bool(self.search.families(start)))):
            start = edge.that_fits(session, self.space, start, launch)
            session.check_text(start, self.baseline)
            if not session.is_out(start):
                break
            start = lighter(self.space, start)
        model = self._model(start)
        if session.is_out(start):
            model.launches.clear()
        elif log_speeds(own := [s for s in session.of(start, DESIGN) if s.round == 0], self.search.objective):
            model.launches.append(((), own))
        return model

    def _speed(self, model: SettingsModel) -> float:
        first = {prompt.id for prompt in self.session.prompts(RECORD, 0)}
        speeds = [own for prompt, own in model.plain_speeds(()).items() if prompt in first] or [
            (-math.inf, 0)
        ]
        gain = self._score(model)(model.costs(()))
        decoding, reading = (fmean(own[n] for own in speeds) for n in (0, 1))
        return self.decode_share * (decoding + math.log(gain)) + (1 - self.decode_share) * reading

    def _learn_drafters(self, model: SettingsModel) -> None:
        speculation = self._speculation(model, ())
        for number, config in enumerate(speculation.unknown()):
            if not config.obstacle and self._has_time(bool(number)):
                speculation.launch(config, self.baseline)

    def _vary_settings(self, model: SettingsModel, most: int, least_worth: float) -> None:
        for _ in range(most * bool(model.launches)):
            score = self._score(model)
            model.widen(model.best(score, CLEAR))
            rise, taken = model.most_telling(score)
            if rise < least_worth or not self._has_time(0.5 + bool(self.search.families(model.base))):
                return
            model.launch(taken, self.baseline)

    def _worth_more(self, model: SettingsModel) -> bool:
        return (
            bool(model.launches)
            and self._has_time(2)
            and model.most_telling(self._score(model))[0] >= self.later_worth
        )

    def _settle(self, model: SettingsModel) -> tuple[Speculation, Taken]:
        """Launch the speculation that should be best with the best settings, until that stands."""
        score = self._score(model)
        taken = model.best(score)
        speculation = self._speculation(model, taken)
        mine, theirs = speculation.plain_speeds, log_speeds(self.recorded, self.search.objective)
        leads = [mine[prompt][0] - theirs[prompt][0] for prompt in theirs if prompt in mine]
        speculation.allow(self.baseline, fmean(leads) if leads and not self.baseline.settings.stages else 0)
        for seed in self.search.seeds:
            speculation.suggest(seed)
        has_variants = False
        for _ in range(MOST_DRAFTINGS):
            rise, config = speculation.most_telling()
            if rise < DRAFTING_WORTH and not has_variants:
                speculation.add_variants(speculation.ranking()[0][1])
                has_variants, (rise, config) = True, speculation.most_telling()
            if rise < DRAFTING_WORTH or not self._has_time(bool(self.launched)):
                break
            speculation.launch(config, self.baseline)
        return speculation, taken

    def _fill_cards(self, speculation: Speculation) -> tuple[Config, Config]:
        """The leader, and its fullest placement. The room that this finds may pay for a longer draft."""
        session, leader = self.session, speculation.ranking()[0][1]
        end_s = finalists.search_end_s(session, self.baseline, self.tokens) - self.keep_s
        end_s += full_context.reserve_s(session, leader, self.tokens)
        fullest = edge.fullest(session, self.space, leader, until_s=end_s)

        def holds(config: Config) -> bool:
            return full_context.survives(session, config, self.tokens, within_s=end_s - session.spent_s)

        for _ in range(MOST_REFITS * bool(leader.settings.stages and self.space.candidate(leader).uses_gpu)):
            if not (self._has_time(3) and holds(fullest)):
                break
            speculation.leave_free(edge.needed_reserve_mib(session, self.space, fullest))
            rival = speculation.ranking()[0][1]
            if drafting_of(rival.settings) == drafting_of(leader.settings) or not rival.settings.stages:
                break
            speculation.launch(rival, self.baseline)
            if speculation.ranking()[0][1] != rival:
                break
            if not holds(pressed := edge.fullest(session, self.space, rival, until_s=end_s)):
                break
            leader, fullest = rival, pressed
        return leader, fullest

    def _confirm(
        self, model: SettingsModel, speculation: Speculation, holder: Config | None = None
    ) -> Confirmation:
        session = self.session
        leader, fullest = self._fill_cards(speculation)
        ranking = [config for _, config in speculation.ranking()]
        # Should the leader fail: the best of each other kind, and then less and less that is untried.
        by_kind = {config.settings.spec: config for config in reversed(ranking)}
        others = [*sorted(by_kind.values(), key=ranking.index), speculation.plain, model.base, *self.starts]
        if leader.settings.stages and session.most_loss < 1 and self._reads_slowly(speculation):
            # The guard may turn down all that share these settings, and the speculation would go with them.
            drafting = drafting_of(leader.settings).given()
            others.insert(0, self.space.with_speculation(self.baseline, drafting.pop("spec"), **drafting))
        rivals: dict[Config, Sequence[str]] = {holder: EVERY_WORKLOAD} if holder else {}
        rivals |= {c: parts for c, parts in speculation.specialists(leader).items() if c not in rivals}
        best_first = [c for c in [fullest, *others] if c.settings.stages or not self.space.fixed.stages]
        session.launches_left = sum(step.launches for step in concurrency.plan(self.search.crowds))
        return finalists.conclude(
            session, self.baseline, best_first, rivals, self.tokens, keep_s=self.keep_s, space=self.space
        )

    def _reads_slowly(self, speculation: Speculation) -> bool:
        """Return whether the chosen settings read prompts far slower than the baseline does."""
        mine, theirs = speculation.plain_speeds, log_speeds(self.recorded, self.search.objective)
        leads = [mine[prompt][1] - theirs[prompt][1] for prompt in theirs if prompt in mine]
        return bool(leads) and fmean(leads) < math.log(1 - LARGE_LOSS)

    def _say_what_was_left(self, model: SettingsModel, speculation: Speculation) -> None:
        session = self.session
        unknown = [
            family.spec for family, ranked in speculation.ranked.items() if is_usual(family) and not ranked
        ]
        session.findings += untried_speculation(session, unknown)
        tried = {option for taken, _ in model.launches for option in taken} | model.dead.keys()
        if (untried := [str(option) for option in model.open if option not in tried]) and not self._has_time(
            2
        ):
            message = f"The budget left no time to try: {'; '.join(untried)}."
            session.findings.append(
                Finding("budget-cut-search", "note", message, "A larger --budget tries them.")
            )


def _best_gain(predictor: Predictor, draftings: Sequence[Settings], costs: Costs) -> float:
    predictions = (predictor.predict(one, costs) for one in draftings)
    return max([1, *(prediction.gain for prediction in predictions if prediction)])


def _decode_share(recorded: Sequence[Sample], metric: Metric) -> float:
    """How much of the objective is decoding, and not reading the prompt."""
    if metric.objective not in (Objective.LATENCY, Objective.TURN):
        return float(metric.objective != Objective.PREFILL)
    shares = [
        1 / (1 + sample.ttft_ms * sample.decode_tps / 1000 / metric.answer_tokens)
        for sample in recorded
        if sample.timed and sample.ttft_ms and sample.decode_tps
    ]
    return fmean(shares) if shares else 0.5
