"""How often the search is right, on simulated engines whose true speeds are known."""

import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))

from mtptune.sweep.strategies.search.strategy import Search
from tests.support.simulation import EVENS_OUT, GAINS_1_3, World, score, space_for

SWEEPS = int(sys.argv[1]) if sys.argv[1:] else 200
SEEDS = range(SWEEPS)


def report(name, scores):
    print(
        f"  {name}: {fmean(one.claimed for one in scores):.1%} claim a gain, "
        f"{fmean(one.wrongly_claimed for one in scores):.1%} wrongly on the mix; "
        f"{fmean(one.covered for one in scores):.1%} of intervals hold the truth; "
        f"the pick averages {fmean(one.share_of_best for one in scores):.3f} of the best, "
        f"in {fmean(one.launches for one in scores):.0f} launches",
        flush=True,
    )


def varied(seed):
    return World.random(random.Random(seed))


for dialect, loudness in (("ik", 1), ("mainline", 1), ("ik", 4)):
    with tempfile.TemporaryDirectory() as folder:
        space = space_for(Path(folder), dialect)
        print(f"{dialect}, noise x{loudness}, {SWEEPS} sweeps each")
        report("nothing matters", [score(Search(space), World(), n, loudness) for n in SEEDS])
        report("settings matter", [score(Search(space), varied(n), n, loudness) for n in SEEDS])
        if (dialect, loudness) != ("ik", 1):
            continue
        report(
            "1.3x, one passing fault",
            [score(Search(space), GAINS_1_3, n, faulty_launch=1 + n % 16) for n in SEEDS],
        )
        for count in (3, 6, 20):
            report(
                f"{count} mixed prompts, no gain",
                [score(Search(space), EVENS_OUT, n, prompts=count) for n in SEEDS],
            )
            report(
                f"{count} mixed prompts, settings matter",
                [score(Search(space), varied(n), n, prompts=count) for n in SEEDS],
            )
