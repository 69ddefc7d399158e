import math

import pytest

from mtptune.sweep.runs.draft_curve import curves
from mtptune.sweep.samples.estimate import Estimate
from mtptune.sweep.samples.objective import Metric, Objective
from mtptune.sweep.samples.sample import Sample
from mtptune.sweep.samples.stats import level, ratio
from mtptune.sweep.samples.validity import diverges_early, is_garbage, loops
from mtptune.sweep.steps.noise_warnings import doubts


def sample(config, round_, tps, workload="code", **fields):
    fields = {"status": "ok", "tokens": 101, "prompt": f"{workload}-{round_}"} | fields
    trial = f"confirm/{round_}/{config}"
    return Sample(
        config=config, engine="ik", workload=workload, round=round_, trial=trial, decode_tps=tps, **fields
    )


def test_the_interval_is_students():
    low, high = Estimate((0.1, 0.2, 0.3)).interval()
    half = 4.302653 * 0.1 / math.sqrt(3)
    assert (low, high) == pytest.approx((math.exp(0.2 - half), math.exp(0.2 + half)))


@pytest.mark.parametrize(
    ("logs", "verdict"),
    [
        ((0.5,), "unconfirmed"),
        ((0.20, 0.21, 0.22), "faster"),
        ((-0.20, -0.21, -0.22), "slower"),
        ((0.3, -0.1, 0.2), "no_difference"),
        ((0.002, 0.002, 0.0021), "no_difference"),
    ],
)
def test_verdicts(logs, verdict):
    assert Estimate(logs).verdict() == verdict


def test_many_requests_in_one_launch_are_one_observation():
    samples = [sample("a", 0, 10 + n, prompt=f"p{n}") for n in range(20)]
    assert level(samples, Metric()).interval() is None


def test_pairing_removes_what_a_prompt_does_to_both():
    base = [sample("base", n, 10 * 2**n) for n in range(4)]
    rival = [sample("rival", n, 11 * 2**n) for n in range(4)]
    assert ratio(rival, base, Metric()).interval() == pytest.approx((1.1, 1.1))


def test_a_void_sample_does_not_tilt_the_mix():
    base = [sample("base", n, 10, name) for n in range(3) for name in ("edit", "prose")]
    rival = [sample("rival", n, 40, "edit", status="void" if n else "ok") for n in range(3)]
    rival += [sample("rival", n, 10, "prose") for n in range(3)]
    assert ratio(rival, base, Metric()).value == pytest.approx(2)


def test_objectives():
    one = sample("a", 0, 20, prefill_tps=300, ttft_ms=1000, joules=50.5)
    values = [Metric(objective, answer_tokens=41)(one) for objective in Objective]
    assert values == pytest.approx([20, 300, 1 / 3, 2, None])  # it is no turn of a session
    assert Metric(Objective.ENERGY)(sample("a", 0, 20)) is None


def test_two_draft_lengths_predict_the_others():
    def drafted(length):
        per_pass = (1 - 0.7 ** (length + 1)) / 0.3
        passes = 10_000 / per_pass
        settings = {"spec": "draft", "draft_len": length, "draft_p_min": 0.0}
        counts = {"tokens": 10_001, "drafted": round(passes * length), "accepted": round(10_000 - passes)}
        return sample(f"k{length}", 0, 10 * per_pass / (1 + 0.1 * length), settings=settings, **counts)

    found = curves([sample("plain", 0, 10), drafted(2), drafted(6)])
    assert found[0].predicted[3].gain == pytest.approx(2.7731 / 1.4, rel=0.01)
    assert max(found[0].predicted, key=lambda point: point.gain).draft_len == 4


PROSE = "The tide follows the moon, which rises later each day, and so the harbour fills later too. "


def test_loops_and_garbage():
    assert loops(PROSE + "I do not know what to say. " * 6)
    assert not loops(PROSE + "".join(f"    total_{n} = count({n})\n" for n in range(9)))
    assert not loops(PROSE + "-" * 20)
    assert all(map(is_garbage, ["", " \n", "G" * 60, "the " * 30, "\ufffd\ufffda\ufffd"]))
    assert not is_garbage(PROSE + "I do not know. " * 9)


def test_only_an_early_fork_is_a_divergence():
    assert diverges_early("Once upon a time", "In a land far away")
    assert not diverges_early(PROSE + "Boats", PROSE + "Ships")
    assert not diverges_early("The ti", PROSE)


def test_other_load_and_drift_are_reported():
    def ids(samples):
        return [finding.id for finding in doubts(samples, 8)]

    assert ids([sample("a", n, 10 + n % 2 / 10, other_cpu_percent=3) for n in range(6)]) == []
    assert ids([sample("a", n, 10, other_cpu_percent=95) for n in range(6)]) == ["other-load"]
    assert ids([sample("a", n, 10 - n / 3) for n in range(6)]) == ["drift"]
    assert ids([sample("a", n, 10 + n % 2 * 3) for n in range(6)]) == ["noisy-machine"]
