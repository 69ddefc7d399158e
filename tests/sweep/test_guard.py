"""A winner is never slower where its user would feel it, and true winners are kept."""

from dataclasses import replace

import pytest

from mtptune.flags.tables.settings import Settings
from mtptune.sweep.samples.objective import Metric, Objective
from mtptune.sweep.strategies.grid import Grid
from mtptune.sweep.strategies.search.drafting_space import families
from mtptune.sweep.strategies.search.strategy import Search
from mtptune.sweep.workloads.depths import AtDepths
from tests.support.simulation import Folder, Numbered, SimulatedPool, World, confirmed, lab_for, space_for

pytestmark = pytest.mark.slow

DRAFTS_WELL = World(acceptance=(0.9, 0.85, 0.8, 0.8), token_cost=0.1, ngram=(2, 1.05, 1, 1.1))
READS_SLOWLY = replace(DRAFTS_WELL, drafter_prefill=0.25)


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    return space_for(tmp_path_factory.mktemp("sim"))


def compared(space, world, seed=0, *, loudness=1, metric=None, workloads=None, side_depth=None, **settings):
    lab = lab_for(SimulatedPool(world, seed, loudness), workloads=workloads, metric=metric)
    rival = space.config(space.engines[0], Settings(**settings))
    return confirmed(lab, space.baseline, rival, 3, side_depth=side_depth), rival


def recommended(result):
    return {one.settings.get("spec") for one in (result.best, *result.by_workload.values(), *result.by_depth)}


@pytest.mark.parametrize("seed", range(3))
def test_lookups_win_over_a_drafter_that_makes_turns_longer(space, seed):
    lab = lab_for(SimulatedPool(READS_SLOWLY, seed))
    result = Search(space).run(lab)
    assert result.best.settings["spec"] == "ngram" and not any("draft" in str(s) for s in recommended(result))
    first = next(
        sample for sample in lab.samples if sample.stage == "confirm" and sample.config != "baseline"
    )
    assert first.settings["spec"] == "ngram", "the drafter is not even put first"


@pytest.mark.parametrize("allowed", [False, True])
def test_a_grid_is_guarded_unless_the_loss_is_allowed(space, allowed):
    lab = lab_for(SimulatedPool(READS_SLOWLY, 0))
    result = Grid(space, {"spec": ["draft", "ngram"], "draft_len": [4]}, allows_loss=allowed).run(lab)
    assert result.best.settings["spec"] == ("draft" if allowed else "ngram")
    assert any("usual turn" in finding.message for finding in result.findings) != allowed


def test_naming_a_kind_does_not_lift_the_guard(space, tmp_path):
    fixed = replace(space_for(tmp_path, spec="draft"), typed_baseline=space.baseline)
    lab = lab_for(SimulatedPool(READS_SLOWLY, 0))
    result = Search(fixed).run(lab)
    assert result.best == result.baseline
    assert ("loses-on-a-workload", "warning") in [(f.id, f.severity) for f in result.findings]


def test_a_setting_that_slows_prompts_gives_way_and_the_rest_is_kept(space):
    world = World(repack=1.2, repack_prefill=0.4, ngram=(2, 1.05, 1, 1.1))
    best = Search(space).run(lab_for(SimulatedPool(world, 0))).best
    assert best.verdict == "faster" and not best.settings.get("repack")


def test_a_loss_at_the_side_depth_counts(space):
    world = replace(DRAFTS_WELL, drafter_at_depth=0.3)
    outcome, rival = compared(space, world, side_depth=4096, spec="draft", draft_len=4)
    assert outcome.gain(rival).verdict() == "faster" and outcome.best() == space.baseline
    assert all("4,096" in loss.what for loss in outcome.losses(rival))


def test_the_winner_at_a_depth_is_guarded_too(space):
    deep = AtDepths(Numbered(), (1024, 4096))
    for world, spec in ((DRAFTS_WELL, "draft"), (READS_SLOWLY, None)):
        outcome, _ = compared(space, world, workloads=deep, spec="draft", draft_len=4)
        assert [one.settings.get("spec") for one in outcome.fields()["by_depth"]] == [spec, spec]


def test_decoding_is_guarded_under_another_objective(space):
    world = World(repack=0.8, repack_prefill=2)
    outcome, rival = compared(space, world, metric=Metric(Objective.PREFILL), repack=True)
    assert outcome.gain(rival).verdict() == "faster" and outcome.best() == space.baseline


def test_a_large_loss_needs_no_proof(space):
    world = World(repack=1.5, repack_prefill=0.4)  # a turn takes 1.19 times as long
    outcomes = [compared(space, world, n, loudness=4, repack=True) for n in range(30)]
    assert sum(not outcome.losses(rival) for outcome, rival in outcomes) <= 3


def test_noise_seldom_rejects_a_winner_that_loses_nowhere(space):
    world = World(ngram=(2.4, 1, 1, 1))
    outcomes = [compared(space, world, seed, side_depth=4096, spec="ngram") for seed in range(100)]
    assert sum(bool(outcome.losses(rival)) for outcome, rival in outcomes) <= 8


@pytest.mark.parametrize("dialect", ["ik", "mainline"])
def test_ageing_lookups_are_tried_only_by_name(tmp_path, dialect):
    free, named = (space_for(tmp_path, dialect, **fixed) for fixed in ({}, {"spec": "ngram-cache"}))
    specs = {family.spec for family in families(free, free.engines[0])}
    assert "ngram-simple" in specs and not specs & {"suffix", "ngram-cache"}
    assert [family.spec for family in families(named, named.engines[0])] == ["ngram-cache"]


def test_a_shared_result_cannot_bring_an_ageing_lookup_in(space):
    lab = lab_for(SimulatedPool(DRAFTS_WELL, 0))
    Search(space, seeds=[Settings(spec="suffix", threads=7)]).run(lab)
    assert any(sample.settings.get("threads") == 7 for sample in lab.samples)
    assert all(sample.settings.get("spec") != "suffix" for sample in lab.samples)


def test_a_larger_budget_completes_the_context_test(tmp_path):
    space, folder, untested = space_for(tmp_path, ctx=32768), Folder(), []
    for budget_s in (3000, 30000):
        result = Search(space).run(lab_for(SimulatedPool(DRAFTS_WELL, 0), budget_s, folder))
        assert result.best.verdict == "faster"
        untested.append(
            ("context-untested", (result.best.config,)) in [(f.id, f.configs) for f in result.findings]
        )
    assert untested == [True, False]
