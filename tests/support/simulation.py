"""An engine whose true speeds are known, with the kinds of noise that a real one has."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from mtptune.flags.capabilities import of_dialect
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.engine import Engine
from mtptune.model.reader import read_model
from mtptune.probe.profile_files import load_profile
from mtptune.sweep.measure.pass_timing import SIZES
from mtptune.sweep.measure.session import Limits, Session
from mtptune.sweep.samples.objective import Metric
from mtptune.sweep.samples.sample import CONTROL
from mtptune.sweep.steps.confirm import confirm
from mtptune.sweep.steps.space import Space
from mtptune.sweep.strategies.recheck import NOTICEABLE_LOSS, Recheck
from mtptune.sweep.workloads.prompt import Prompt, asking
from mtptune.sweep.workloads.prompt_sets import Own
from tests.support.gguf_files import write_model

WORKLOADS = ("edit", "code", "prose", "summary")
TOKENS = 128
BASE_TPS = 10
LOAD_S = 30
CORES = 14
MOOD = 0.02  # the spread of a machine's speed from day to day, beyond its drift within one
# How much easier or harder than its workload a prompt is to draft, in log odds.
PROMPT_LUCK = (-0.6, -0.3, 0, 0.3, 0.6)


def space_for(folder, dialect="ik", profile="xeon-e5-2680v4", *, drafter=True, **fixed):
    model = read_model(write_model(folder / "model.gguf", layers=4, quant="Q8_0"))
    draft = read_model(write_model(folder / "draft.gguf", layers=1, quant="Q8_0"))
    engine = Engine(dialect, Path("/sim/llama-server"), of_dialect(dialect), "1", (), "sim")
    return Space(model, [draft] * drafter, load_profile(profile), [engine], Settings(**fixed))


class Numbered:
    """Prompts with no text, as nothing reads them."""

    names, distinct_sets, holds_out = WORKLOADS, 100, True

    def prompts(self, index, *, fresh, aside=()):
        return [Prompt(f"{name}-{2 * index + fresh}", name, ()) for name in WORKLOADS]


def mixed_prompts(count, seed):
    """A user's file: prompts of any kind under one name, whose lengths say nothing of their kind."""
    rng = random.Random(f"prompts {seed}")
    texts = [f"{rng.choice(WORKLOADS)} {rng.random()}" for _ in range(count)]
    return [
        Prompt(f"prompt-{n}", "prompts", asking("." * rng.randrange(99) + f" {text}"))
        for n, text in enumerate(texts, 1)
    ]


@dataclass(frozen=True)
class World:
    """With the defaults, no setting matters."""

    repack: float = 1
    flash_attn: float = 1
    no_mmap: float = 1
    best_threads: float = CORES
    thread_penalty: float = 0
    acceptance: tuple | None = None  # by workload
    token_cost: float = 0.15
    ngram: tuple = (1, 1, 1, 1)
    heeds_threshold: bool = True
    repacks_unasked: bool = False  # as mainline does
    drafter_prefill: float = 1  # the speed of reading prompts with a draft model
    repack_prefill: float = 1
    drafter_at_depth: float = 1  # what is left of a draft model's decode speed, deep in a context

    @classmethod
    def random(cls, rng):
        quality = rng.uniform(0.3, 0.85)
        return cls(
            repack=rng.choice([1, rng.uniform(0.9, 1.2)]),
            flash_attn=rng.choice([1, rng.uniform(0.93, 1.15)]),
            no_mmap=rng.choice([1, 1, rng.uniform(0.95, 1.1)]),
            best_threads=rng.choice([CORES, CORES, 10, 7]),
            thread_penalty=rng.uniform(0.1, 0.4),
            acceptance=tuple(min(0.95, quality + shift) for shift in (0.2, 0.1, -0.15, -0.05)),
            token_cost=rng.uniform(0.06, 0.45),
            ngram=(rng.uniform(1, 2.5), rng.uniform(0.95, 1.1), rng.uniform(0.97, 1), rng.uniform(0.95, 1.2)),
        )

    def plain_tps(self, settings):
        miss = math.log((settings.threads or CORES) / self.best_threads)
        speed = BASE_TPS * math.exp(-self.thread_penalty * miss**2)
        repacks = self.repacks_unasked if settings.repack is None else settings.repack
        speed *= self.repack if repacks else 1
        speed *= 1 if settings.flash_attn is False else self.flash_attn
        unmapped = settings.mmap is False or (repacks and not self.repacks_unasked)
        return speed * (self.no_mmap if unmapped else 1)

    def prefill_tps(self, settings):
        speed = 100 * (self.repack_prefill if settings.repack else 1)
        return speed * (self.drafter_prefill if "draft" in settings.stages else 1)

    def true_tps(self, settings, workloads=WORKLOADS):
        gains = [
            drafting(self, settings.spec, settings.draft_len or 16, settings.draft_p_min, name, luck)[0]
            for name, luck in product(workloads, PROMPT_LUCK)
        ]
        return self.plain_tps(settings) * geometric_mean(gains)

    def best_tps(self):
        """Over far more values than the search tries."""
        switches = product(range(1, 2 * CORES + 1), *[(True, False)] * 3)
        plain = max(
            self.plain_tps(Settings(threads=t, repack=r, flash_attn=f, mmap=m)) for t, r, f, m in switches
        )
        drafts = product(("none", "ngram", "draft", "ngram+draft"), range(1, 17), (0, 0.5, 0.75))
        top = max(self.true_tps(Settings(spec=s, draft_len=k, draft_p_min=p)) for s, k, p in drafts)
        return plain * top / self.plain_tps(Settings())


# N-grams win as much on some kinds of prompt as they lose on the others.
EVENS_OUT = World(ngram=(1.5, 1.1, 1 / 1.5, 1 / 1.1))
GAINS_1_3 = World(repack=1.3)


@cache
def drafting(world, spec, length, p_min, workload, luck):
    """The gain, the tokens drafted per pass, and the share of drafts alive at each position."""
    index, stages = WORKLOADS.index(workload), (spec or "").split("+")
    gain, drafted, alive = 1.0, 0, []
    if "draft" in stages:
        rate = (world.acceptance or (0.5,) * 4)[index]
        rate = 1 / (1 + (1 / rate - 1) * math.exp(-luck))
        alive = [rate**depth for depth in range(1, length + 1)]
        # A threshold ends most drafts just before their first miss, and a few too soon.
        skill = 0.7 * (p_min or 0) * world.heeds_threshold
        alive = [share * (1 - 0.15 * skill) ** depth for depth, share in enumerate(alive, 1)]
        drafted = (1 - skill) * length + skill * min(length, sum(alive) + 1)
        gain = (1 + sum(alive)) / (1 + world.token_cost * drafted) if world.acceptance else 1
    if "ngram" in stages:
        lookup = world.ngram[index] ** (1 + luck)
        gain = lookup if not alive else max(gain, lookup) * min(gain, lookup, 1) ** 0.7
        drafted = drafted or abs(lookup - 1)  # without a match it drafts nothing, and changes nothing
    return gain, drafted, alive


@dataclass
class SimulatedRunner:
    """Each launch has its luck, one in twenty is disturbed, the machine drifts and each request jitters."""

    world: World
    seed: int
    loudness: float = 1  # scales all the noise
    drift: float = 0
    faulty_launch: int | None = None  # it fails, whatever it runs
    trials: list = field(default_factory=list)

    def run(self, trial, launch, waits, record):
        rng = random.Random(f"{self.seed} {len(self.trials)}")  # not the key, which hashes a temporary path
        self.trials.append(trial)
        if len(self.trials) == self.faulty_launch:
            record(trial.config.sample(status="failed", reason="crash", cause="Killed.", seconds=LOAD_S))
            return
        if not trial.asks:
            record(trial.config.sample(status="void", reason=CONTROL, seconds=LOAD_S))
        self.drift = 0.9 * self.drift + rng.gauss(0, 0.01)
        launch_luck = self.drift + rng.gauss(0, 0.02) - (rng.random() < 0.05) * rng.uniform(0.03, 0.12)
        for number, ask in enumerate(trial.asks):
            noise = math.exp(self.loudness * (launch_luck + rng.gauss(0, 0.03)))
            sample = self.answer(ask, noise, LOAD_S * (number == 0))
            if not record(sample):
                return

    def answer(self, ask, noise, load_s):
        settings, prompt = ask.config.settings, ask.prompt
        workload, name = "summary" if prompt.fill_tokens else prompt.workload, prompt.id.partition("@")[0]
        if workload not in WORKLOADS:
            workload, name = prompt.messages[0]["content"].split()[-2:]
        luck = random.Random(f"{self.seed} {name}").choice(PROMPT_LUCK)
        gain, drafted, alive = drafting(
            self.world, settings.spec, settings.draft_len or 16, settings.draft_p_min, workload, luck
        )
        passes = (TOKENS - 1) / (1 + sum(alive))
        speed = self.world.plain_tps(settings) * gain * noise
        step_ms = 1000 / self.world.plain_tps(settings) / noise
        prompt_tokens = prompt.fill_tokens or 200
        prefill_tps = self.world.prefill_tps(settings) * noise
        if "draft" in settings.stages and prompt.depth:
            speed *= self.world.drafter_at_depth
        return ask.config.sample(
            status="ok",
            workload=prompt.workload,
            prompt=prompt.id,
            prompt_tokens=prompt_tokens,
            tokens=TOKENS,
            decode_tps=speed,
            prefill_tps=prefill_tps,
            ttft_ms=1000 * prompt_tokens / prefill_tps,
            drafted=math.ceil(passes * drafted),
            accepted=round(passes * sum(alive)),
            by_position=[(round(passes), round(passes * share)) for share in alive] or None,
            load_s=LOAD_S,
            draft_ms=passes * drafted * step_ms * self.world.token_cost / 2 if alive else None,
            pass_ms={n: step_ms * (1 + (n - 1) * self.world.token_cost / 2) for n in SIZES}
            if ask.times_passes
            else None,
            seconds=load_s + prompt_tokens / 100 + (ask.max_tokens or TOKENS) / speed,
        )


def session_for(runner, budget_s=8 * 3600, earlier=(), stored=None, workloads=None, **limits):
    append = (stored if stored is not None else []).append
    return Session(
        runner, workloads or Numbered(), Metric(), Limits(budget_s, **limits), earlier=earlier, append=append
    )


@dataclass(frozen=True)
class Score:
    claimed: bool  # a gain, for the mix or for any workload
    wrongly_claimed: bool  # for the mix, where the truth is no gain
    covered: bool
    share_of_best: float
    launches: int
    launches_to_first_answer: int


def score(strategy, world, seed, loudness=1, *, prompts=None, faulty_launch=None):
    """With `prompts`, the user has a file of that many, and the truth is about all that they might have
    sent.
    """
    world = replace(world, repacks_unasked=strategy.space.engines[0].caps.family == "mainline")
    runner = SimulatedRunner(world, seed, loudness, faulty_launch=faulty_launch)
    workloads = prompts and Own(mixed_prompts(prompts, seed), split=True)
    result = strategy.run(session_for(runner, workloads=workloads))

    def true_tps(entry):
        return world.true_tps(Settings(**entry.settings))

    challenger = result.comparisons[0]
    truth = true_tps(challenger) / true_tps(result.baseline)
    return Score(
        claimed=any(entry.config != "baseline" for entry in [result.best, *result.by_workload.values()]),
        wrongly_claimed=result.best.config != "baseline"
        and true_tps(result.best) <= true_tps(result.baseline),
        covered=challenger.gain_low <= truth <= challenger.gain_high,
        share_of_best=true_tps(result.best) / world.best_tps(),
        launches=len(runner.trials),
        launches_to_first_answer=max(
            n for n, trial in enumerate(runner.trials, 1) if trial.stage == "confirm"
        ),
    )


def recheck_alarm(space, seed, *, gain_kept=1, speed_kept=1, loudness=1):
    """Whether a recheck after a rebuild raises the alarm, whether it passes, and its launches.

    Each day has its own mood.
    """
    rng, engine = random.Random(f"recheck {seed}"), space.engines[0]
    world = replace(World.random(rng), repack=1.3)
    winner = space.config(engine, Settings(repack=True, spec="ngram"))
    runners = [
        SimulatedRunner(replace(world, repack=1.3 * kept), seed, loudness, trials=[None] * day)
        for day, kept in ((0, 1), (100, gain_kept))
    ]
    then = session_for(runners[0])
    confirm(then, space.baseline, {winner: ()}, rng.choice((3, 4, 6)))
    factor = math.exp(rng.gauss(0, MOOD) - rng.gauss(0, MOOD)) / speed_kept
    old = [s.model_copy(update={"decode_tps": s.decode_tps * factor}) for s in then.samples]
    sides = ([s for s in old if s.config == one.id] for one in (winner, space.baseline))
    recheck = Recheck(winner, space.baseline, *sides)
    recheck.run(session_for(runners[1]))
    is_alarm = recheck.has_lost_gain or recheck.has_lost_speed
    return is_alarm, not is_alarm and recheck.possible_loss <= NOTICEABLE_LOSS, len(runners[1].trials) - 100
