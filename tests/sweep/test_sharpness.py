"""Close pairs, counted prompts and disturbances, on a simulated engine that gives tokens."""

import random
from dataclasses import replace
from statistics import fmean, median

import pytest

from mtptune.flags.tables.settings import Settings
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.estimate import Variance
from mtptune.sweep.samples.gain import gain_on_new_prompts
from mtptune.sweep.strategies.search.strategy import Search
from mtptune.sweep.workloads.prompt_sets import Own
from tests.support.simulation import (
    Folder,
    SimulatedPool,
    World,
    confirmed,
    lab_for,
    launched,
    mixed_prompts,
    score,
    space_for,
)
from tests.support.text_simulation import TextPool, TextWorld

pytestmark = pytest.mark.slow

LOOKUP = Settings(spec="ngram", draft_len=8, ngram_match=3)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return space_for(tmp_path_factory.mktemp("sim"), drafter=False, holds_two=True)


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    return space_for(tmp_path_factory.mktemp("sim"), drafter=False)


def compared(space, pool, settings, blocks, **options):
    rival = space.config(space.engines[0], settings)
    outcome = confirmed(lab_for(pool, **options), space.baseline, rival, blocks)
    return outcome, rival


def test_degrees_of_freedom_add_up_as_satterthwaite_has_it():
    total = Variance(2, 4) + Variance(3, 9) + Variance()
    assert (total.value, total.degrees_of_freedom) == pytest.approx((5, 25 / (4 / 4 + 9 / 9)))


@pytest.mark.parametrize("replay_error", [0, 0.2])
def test_counts_narrow_the_interval_and_it_still_holds(roomy, replay_error):
    world, held, errors = TextWorld(token_cost=0.1, replay_error=replay_error), [], []
    for seed in range(60):
        outcome, rival = compared(roomy, TextPool(world, seed, load_s=2), LOOKUP, 6)
        gain, theirs = outcome.gain(rival), outcome.samples(roomy.baseline)
        uncounted = [s.model_copy(update={"drafted": 0, "accepted": 0}) for s in outcome.samples(rival)]
        timed = gain_on_new_prompts(uncounted, theirs, outcome.lab.metric)
        low, high = gain.interval()
        held.append(low <= world.gain(LOOKUP) <= high)
        errors.append([abs(one.value / world.gain(LOOKUP) - 1) for one in (gain, timed)])
    assert fmean(held) >= 0.9
    assert fmean(own for own, _ in errors) < 0.9 * fmean(timed for _, timed in errors)


def test_only_the_challenger_answers_the_prompts_that_are_counted(roomy):
    outcome, rival = compared(roomy, TextPool(TextWorld(token_cost=0.1), 0, load_s=2), LOOKUP, 5)
    paired = {sample.prompt for sample in outcome.samples(roomy.baseline)}
    counted = [sample.workload for sample in outcome.samples(rival) if sample.prompt not in paired]
    assert counted.count("edit") > len(counted) / 2 > 0


@pytest.mark.parametrize(("prompts", "narrowed_by"), [(8, "prompts"), (400, "time")])
def test_it_says_whether_time_or_prompts_would_narrow_it(roomy, prompts, narrowed_by):
    workloads = Own(mixed_prompts(prompts, 1), split=True)
    outcome, _ = compared(
        roomy, TextPool(TextWorld(token_cost=0.1), 1, load_s=2), LOOKUP, 5, workloads=workloads
    )
    result = Result(**outcome.fields())
    assert result.narrowed_by == narrowed_by
    if narrowed_by == "prompts":
        own, whole = result.on_prompts_asked, result.comparisons[0]
        assert whole.gain_low < own.gain_low < own.gain_high < whole.gain_high


def test_close_pairs_take_out_a_drift_that_turns_do_not(roomy, tight):
    class Drifting(SimulatedPool):
        def answer(self, config, ask, noise):
            self.speed = getattr(self, "speed", 1) * random.Random(self.clock_s).lognormvariate(0, 0.08)
            return super().answer(config, ask, noise * self.speed)

    def width(space):
        outcomes = (compared(space, Drifting(World(), seed), Settings(threads=3), 5) for seed in range(20))
        return median(outcome.gain(rival).half_width() for outcome, rival in outcomes)

    assert width(roomy) < 0.5 * width(tight)


@pytest.mark.parametrize("settings", [Settings(threads=3), LOOKUP])
def test_a_disturbed_request_is_void_and_asked_again_but_never_of_a_lookup_that_has_seen_it(roomy, settings):
    pool = SimulatedPool(World(), 0, load_s=2, busy_until_s=25, busy_speed=0.5)
    outcome, rival = compared(roomy, pool, settings, 3)
    samples = outcome.lab.samples
    disturbed = {(s.config, s.prompt) for s in samples if s.reason == "disturbed"}
    assert disturbed and disturbed <= {(s.config, s.prompt) for s in samples if s.timed}
    assert min(sample.decode_tps for sample in samples if sample.timed) > 8
    drafting = (own for own in launched(outcome.lab) if own[0].settings.get("spec"))
    assert all(len({sample.prompt for sample in own}) == len(own) for own in drafting)
    assert outcome.gain(rival).value == pytest.approx(1, abs=0.05)


def test_a_machine_that_is_always_busy_gets_a_verdict_after_one_wait(roomy):
    pool = SimulatedPool(World(repack=1.3), 0, load_s=2, busy_until_s=10**9, busy_speed=0.5)
    outcome, rival = compared(roomy, pool, Settings(repack=True), 3)
    assert outcome.best() == rival
    assert sum(sample.reason == "disturbed" for sample in outcome.lab.samples) == 1


def test_a_modest_gain_is_claimed_with_one_launch_in_five_disturbed(tight):
    scores = [score(Search(tight), World(repack=1.15), seed, busy_share=0.2) for seed in range(10)]
    assert sum(one.claimed and one.share_of_best > 0.99 for one in scores) >= 9


@pytest.mark.parametrize("launch", range(3, 8))
def test_no_setting_is_dropped_on_one_slow_launch(tight, launch):
    class SlowOnce(SimulatedPool):
        def answer(self, config, ask, noise):
            return super().answer(config, ask, noise * (0.7 if self.launches == launch else 1))

    world = World(flash_attn=1 / 1.3)
    best = Search(tight).run(lab_for(SlowOnce(world, launch))).best
    assert (best.verdict, best.settings["flash_attn"]) == ("faster", False)


def test_speculation_comes_first_and_only_a_winner_fills_its_context_once(tight):
    workloads = Own(mixed_prompts(24, 0), split=True)
    lab = lab_for(TextPool(TextWorld(token_cost=0.1), 0, load_s=120), workloads=workloads)
    published = []
    lab.publish = lambda _: published.append([own[0].stage for own in launched(lab)])
    result = Search(tight).run(lab)
    (stages,) = published
    assert (stages[:2], stages[-1], stages.count("context")) == (["record", "speculation"], "context", 1)
    assert "ngram" in result.best.settings["spec"]


def test_a_challenger_without_a_lead_waits_until_all_else_is_tried(tight):
    Search(tight).run(lab := lab_for(SimulatedPool(World(), 0, loudness=0.1)))
    stages = [own[0].stage for own in launched(lab)]
    assert set(stages[stages.index("confirm") :]) == {"confirm", "context"}
    assert stages.count("confirm") == 6


def test_the_budget_that_is_named_settles_a_probable_gain(tight):
    world, settled = World(repack=1.15), []
    for seed in range(24):
        folder = Folder()
        short = lab_for(SimulatedPool(world, seed, loudness=2), 1300, folder)
        if (unproved := Search(tight).run(short).unproved) and unproved.seconds:
            budget_s = short.budget.spent_s + 2 * unproved.seconds
            result = Search(tight).run(lab_for(replace(short.where.pool), max(1301, budget_s), folder))
            settled.append(result.best.verdict == "faster")
    assert len(settled) >= 3 and fmean(settled) >= 0.75
