"""A search records enough prompts for its pick to suit others too, as far as the budget allows."""

from collections import Counter
from dataclasses import dataclass

import pytest

from mtptune.sweep.samples.sample import RECORD, Trace
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.strategies.search.recording import ENOUGH_PROMPTS, RECORDING_SHARE, define_stages
from mtptune.sweep.workloads.builtin.prompts import builtin_prompt
from mtptune.sweep.workloads.prompt_sets import BuiltIn
from tests.support.simulation import WORKLOADS, SimulatedRunner, World, session_for, space_for

NIGHT_S, HOUR_S, MINUTE_S = 8 * 3600, 3600, 60


@dataclass
class GivesTokens(SimulatedRunner):
    crashes_at: str | None = None  # once

    def answer(self, ask, noise, load_s):
        if ask.prompt.id == self.crashes_at:
            self.crashes_at = None
            return ask.config.sample(status="failed", reason="crash", cause="Killed.", seconds=HOUR_S / 2)
        trace = Trace(prompt=[1, 2], answer=[3, 4])
        return super().answer(ask, noise, load_s).model_copy(update={"trace": trace})

    def run(self, trial, launch, waits, record):
        super().run(trial, launch, waits, lambda sample: record(sample) and sample.status != "failed")


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setattr("mtptune.sweep.steps.baseline.RETRY_WAIT_S", 0)
    baseline = space_for(tmp_path).baseline

    def record(runner, budget_s, **options):
        session = session_for(runner, budget_s, **options)
        define_stages(session)
        working_baseline(session, RECORD, [baseline])
        return session.samples

    return record


def test_with_time_to_spare_one_launch_records_enough_of_each_workload(recorded):
    samples = recorded(runner := GivesTokens(World(), 0), NIGHT_S)
    assert Counter(sample.workload for sample in samples) == dict.fromkeys(WORKLOADS, ENOUGH_PROMPTS)
    assert len(runner.trials) == 1


def test_it_stops_at_its_share_of_the_budget(recorded):
    seconds = [sample.seconds for sample in recorded(GivesTokens(World(), 0), HOUR_S / 2)]
    assert sum(seconds[:-1]) < RECORDING_SHARE * HOUR_S / 2 <= sum(seconds)


def test_each_workload_is_recorded_however_short_the_budget(recorded):
    assert [sample.workload for sample in recorded(GivesTokens(World(), 0), 3 * MINUTE_S)] == list(WORKLOADS)


def test_a_server_that_gives_no_tokens_is_not_asked_for_more(recorded):
    assert len(recorded(SimulatedRunner(World(), 0), 9 * MINUTE_S + 59)) == len(WORKLOADS)
    assert len(recorded(SimulatedRunner(World(), 0), NIGHT_S)) < ENOUGH_PROMPTS * len(WORKLOADS)


@pytest.mark.parametrize("budget_s", [HOUR_S / 2, NIGHT_S])
def test_a_resumed_run_records_nothing_more(recorded, budget_s):
    whole = recorded(GivesTokens(World(), 0), budget_s)
    assert recorded(runner := GivesTokens(World(), 0), budget_s, earlier=whole) == whole
    assert not runner.trials


def test_a_slow_mishap_among_the_further_prompts_does_not_fail_the_baseline(recorded):
    samples = recorded(GivesTokens(World(), 0, crashes_at="edit-6"), HOUR_S)
    assert sum(sample.is_mishap for sample in samples) == 1
    assert "edit-6" in {sample.prompt for sample in samples if sample.timed}


def test_no_subject_comes_twice_since_ngrams_would_remember_it(recorded):
    samples = recorded(GivesTokens(World(), 0), NIGHT_S, workloads=BuiltIn(("edit",)))
    code = [builtin_prompt("edit", int(s.prompt.removeprefix("edit-"))).split("```")[1] for s in samples]
    assert len(set(code)) == len(code) >= ENOUGH_PROMPTS
