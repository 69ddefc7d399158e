"""The launches that replay feeds on: the baseline's answers, and each draft model's guesses at them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from mtptune.flags.predict.placement import drafter_of
from mtptune.flags.tables.drafters import DRAFT, kind_of_file
from mtptune.flags.tables.settings import ALL_LAYERS
from mtptune.sweep.measure.config import Ask, Config, Trial
from mtptune.sweep.measure.pass_timing import ENOUGH_S, FEWEST_ROUNDS, MOST_ROUNDS
from mtptune.sweep.measure.session import Session
from mtptune.sweep.samples.sample import GUESS, RECORD, Sample
from mtptune.sweep.steps.space import Space, engine_of
from mtptune.sweep.steps.stages import DESIGN, SPECULATION
from mtptune.sweep.strategies.search.drafting_space import drafter_names
from mtptune.sweep.strategies.search.settings_model import ANSWER_TOKENS
from mtptune.sweep.workloads.prompt import Prompt

# How many launches' prompts are recorded, whatever they take; a guess.
SETS_BY_BUDGET_S = ((600, 1), (4 * 3600, 2), (math.inf, 3))
# Of each workload, where time allows. Fewer fit the pick to their own luck: see benchmarks/recorded.py.
ENOUGH_PROMPTS = 8
RECORDING_SHARE = 0.15  # of the budget; a guess


def define_stages(session: Session) -> None:
    """Every launch of the search answers recorded prompts, so that it can be held against its prediction."""
    sets = min(
        session.workloads.distinct_sets,
        next(n for most_s, n in SETS_BY_BUDGET_S if session.first_budget_s < most_s),
    )

    def timing_passes(asks: list[Ask]) -> list[Ask]:
        """Once at each depth."""
        lasts = {ask.prompt.depth: ask for ask in asks}.values()
        return [replace(ask, times_passes=ask in lasts) for ask in asks]

    def to_record(_: int, config: Config) -> list[Ask]:
        first, *others = (session.prompts(RECORD, number) for number in range(sets))
        asks = {prompt: Ask(config, prompt, records=True) for prompt in chain(first, *others)}
        until_s = RECORDING_SHARE * session.first_budget_s
        spare = [
            Ask(config, p, records=True, until_s=until_s) for p in _spare_prompts(session) if p not in asks
        ]
        # The first set comes first, as in the launches that will be compared with its replay.
        needed = list(asks.values())
        return [*timing_passes(needed[: len(first)]), *needed[len(first) :], *spare]

    session.define(RECORD, to_record)
    session.define(
        DESIGN, lambda _, c: timing_passes([Ask(c, p, ANSWER_TOKENS) for p in session.prompts(RECORD, 0)])
    )
    session.define(
        SPECULATION, lambda _, config: [Ask(config, prompt) for prompt in session.prompts(RECORD, 0)]
    )


def _spare_prompts(session: Session) -> list[Prompt]:
    """None stands in for one that is set aside, since that would take another launch."""
    workloads = session.workloads
    each = len(workloads.prompts(0, fresh=False)) / len(workloads.names)
    sets = range(min(workloads.distinct_sets, math.ceil(ENOUGH_PROMPTS / each)))
    every = dict.fromkeys(chain.from_iterable(workloads.prompts(number, fresh=False) for number in sets))
    return [prompt for prompt in every if prompt.id not in session.set_aside]


def launch_s(session: Session, baseline: Config) -> float:
    """What an ordinary launch should take, going by the recording's."""
    first = {prompt.id for prompt in session.prompts(RECORD, 0)}
    own = [
        sample for sample in session.of(baseline, RECORD) if sample.prompt in first and not sample.is_mishap
    ]
    return sum(sample.seconds - min(sample.seconds / 2, _passes_s(sample)) for sample in own)


def _passes_s(sample: Sample) -> float:
    once_s = sum((sample.pass_ms or {}).values()) / 1000
    return min(MOST_ROUNDS * once_s, max(FEWEST_ROUNDS * once_s, ENOUGH_S))


def drafters_alone(space: Space, plain: Config) -> list[Config]:
    """Each draft model as a server of its own, where and how it would run as a drafter."""
    found, engine = [], engine_of(plain)
    for name in drafter_names(space):
        draft = space.setup(engine, name).draft
        if (
            draft is None
            or kind_of_file(draft) is not DRAFT
            or (space.fixed.spec and DRAFT not in space.fixed.drafters)
        ):
            continue
        candidate = space.candidate(space.with_speculation(plain, DRAFT.name, draft_model=name))
        own, beside = drafter_of(candidate), candidate.settings
        threads = beside.drafter_threads or beside.threads
        alone = own.changed(
            threads=threads,
            batch_threads=threads,
            slots=1,
            draft_model=name,
            batch=None,
            ubatch=None,
            gpu_layers=None if own.no_gpu else ALL_LAYERS * own.uses_gpu,
        )
        command = replace(
            alone.render(str(engine.path)).command, env=plain.command.env if plain.command else {}
        )
        label = f"{draft.path.name} alone"
        found.append(
            Config(f"alone-{draft.fingerprint[:8]}", label, engine, command, alone.settings, str(draft.path))
        )
    return found


def guess(session: Session, drafter: Config, recorded: Sequence[Sample]) -> None:
    asks = (
        Ask(drafter, Prompt(s.prompt or "", s.workload or "", ()), recorded=s.trace)
        for s in recorded
        if s.trace
    )
    session.run(Trial(GUESS, 0, drafter, tuple(asks)))
