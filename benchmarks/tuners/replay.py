"""Random search, on the grid's measurements instead of launches."""

import random
from operator import attrgetter, itemgetter
from statistics import fmean

from mtptune.sweep.samples.sample import grouped
from mtptune.sweep.samples.stats import level

SEEDS = 51


def typical_pick(run, seconds):
    """The pick of the median seed. Each trial is answered by that configuration's first launch."""
    first = [s for s in run.samples if (s.stage, s.round) == ("grid", 0) and s.config != "baseline"]
    measured = list(grouped(first, attrgetter("config")).values())
    launches = round(seconds / fmean(sum(sample.seconds for sample in own) for own in measured))
    speeds = [
        (speed.value if (speed := level(own, attrgetter("decode_tps"))) else 0, own[0].argv)
        for own in measured
    ]
    picks = sorted(
        (max(random.Random(seed).choices(speeds, k=launches)) for seed in range(SEEDS)), key=itemgetter(0)
    )
    return {"argv": picks[SEEDS // 2][1], "launches": launches, "seconds": seconds}
