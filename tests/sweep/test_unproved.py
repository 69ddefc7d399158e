"""A gain that is likely but unproved is called so, with what would settle it."""

import math
import random
import re
from dataclasses import replace

import pytest

from mtptune.flags.tables.settings import Settings
from mtptune.sweep.runs.result import Result, Unproved
from mtptune.sweep.samples.estimate import Estimate, Variance
from mtptune.sweep.samples.sample import BASELINE
from tests.support.runs import Story
from tests.support.simulation import SimulatedPool, World, confirmed, lab_for, space_for


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    return space_for(tmp_path_factory.mktemp("sim"))


def compared(space, world, seed, rounds, loudness=4):
    lab = lab_for(SimulatedPool(world, seed, loudness))
    rival = space.config(space.engines[0], Settings(repack=True))
    return Result(**confirmed(lab, space.baseline, rival, rounds).fields())


def test_two_rounds_of_a_true_gain_are_mostly_probable_and_never_nothing(space):
    results = [compared(space, World(repack=1.5), seed, 2, loudness=2) for seed in range(30)]
    unproved = [result for result in results if result.best == result.baseline]
    assert sum(bool(result.unproved) for result in unproved) > 0.7 * len(unproved) > 0
    assert not any(result.rules_out_a_gain for result in results)
    assert not any(result.unproved for result in results if result.best != result.baseline)


def test_no_gain_is_seldom_probable_and_enough_rounds_rule_it_out(space):
    assert sum(bool(compared(space, World(), seed, 3).unproved) for seed in range(60)) <= 12
    assert sum(compared(space, World(), seed, 6, loudness=1).rules_out_a_gain for seed in range(10)) >= 8


def test_a_challenger_that_fails_the_guard_is_not_probable(space):
    world = World(repack=1.5, repack_prefill=0.1)
    assert not any(compared(space, world, seed, 2).unproved for seed in range(10))


def test_the_report_and_the_export_give_the_figure_and_keep_the_baseline(cli, tmp_path):
    story = Story(gpu=False)
    story.confirm({"threads=12": {"factor": 1.5}}, rounds=2)
    unproved = Unproved(config="threads=12", rounds=4, seconds=300)
    folder = story.write(tmp_path / "run", story.result("search", BASELINE, unproved=unproved, seconds=200))
    text = " ".join(cli("report", folder).out.split())
    assert re.search(r"Probably faster, not yet proved: 1\.\d\dx", text)
    assert (
        "--threads 12" in text
        and "About 5 min more should settle it: repeat the command with --budget 14m" in text
    )
    exported = cli("export", folder, "--force")
    assert "probably faster" in exported.out + exported.err and "--threads 12" not in exported.out


def test_the_rounds_that_are_named_prove_such_a_gain_about_nine_times_in_ten():
    seen, rng = Estimate((0.0, 0.1, 0.2)), random.Random(0)
    rounds = seen.blocks_to_prove(has_new_prompts=True)
    repeats = [Estimate(tuple(rng.gauss(0.1, 0.1) for _ in range(rounds))) for _ in range(1000)]
    assert 850 < sum(one.verdict() == "faster" for one in repeats) < 950


def test_rounds_cannot_make_up_for_too_few_prompts():
    seen = Estimate((math.log(1.2), math.log(1.3)))
    seen = replace(seen, from_prompts=Variance(0.1**2, 3))
    assert seen.blocks_to_prove(has_new_prompts=True)
    assert seen.blocks_to_prove(has_new_prompts=False) is None
