"""Optuna's samplers, searching the grid's measurements instead of launching."""

from operator import attrgetter
from statistics import fmean

import optuna

from mtptune.flags.tables.settings import Settings
from mtptune.sweep.samples.sample import grouped
from mtptune.sweep.samples.stats import level
from mtptune.sweep.steps.space import without_idle_drafting

SEEDS = 51
SAMPLERS = {
    # Half of a short budget would go to its ten opening random trials.
    "TPE": lambda seed: optuna.samplers.TPESampler(seed=seed, n_startup_trials=5),
    "random": lambda seed: optuna.samplers.RandomSampler(seed=seed),
}


def typical_pick(name, run, launches):
    """The pick of the median seed. Each trial is answered by that configuration's first launch."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    axes = run.header.request["grid"]
    first = [s for s in run.samples if (s.stage, s.round) == ("grid", 0) and s.config != "baseline"]
    measured = grouped(first, lambda sample: tuple(sample.settings.get(axis) for axis in axes))

    def samples(point):
        settings = without_idle_drafting(Settings(**point))
        return measured[tuple(getattr(settings, axis) for axis in axes)]

    def speed(point):
        estimate = level(samples(point), attrgetter("decode_tps"))
        return estimate.value if estimate else 0

    def search(seed):
        study = optuna.create_study(direction="maximize", sampler=SAMPLERS[name](seed))
        study.optimize(
            lambda trial: speed({axis: trial.suggest_categorical(axis, axes[axis]) for axis in axes}),
            launches,
        )
        return study

    studies = sorted(map(search, range(SEEDS)), key=attrgetter("best_value"))
    seconds = fmean(sum(s.seconds for t in study.trials for s in samples(t.params)) for study in studies)
    return {
        "argv": samples(studies[SEEDS // 2].best_params)[0].argv,
        "launches": launches,
        "seconds": seconds,
    }
