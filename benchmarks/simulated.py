"""How often the search is right, on simulated engines whose true speeds are known."""

import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))

from mtptune.sweep.strategies.search.strategy import Search
from tests.support.simulation import World, score, space_for

SWEEPS = int(sys.argv[1]) if sys.argv[1:] else 200

for dialect, loudness in (("ik", 1), ("mainline", 1), ("ik", 4)):
    with tempfile.TemporaryDirectory() as folder:
        space = space_for(Path(folder), dialect)
        flat = [score(Search(space), World(), seed, loudness) for seed in range(SWEEPS)]
        worlds = [World.random(random.Random(seed)) for seed in range(SWEEPS)]
        varied = [score(Search(space), world, seed, loudness) for seed, world in enumerate(worlds)]
    print(
        f"{dialect}, noise x{loudness}, {SWEEPS} sweeps each\n"
        f"  nothing matters: {fmean(one.claimed for one in flat):.1%} claim a gain, "
        f"{fmean(one.covered for one in flat):.1%} of intervals hold the truth\n"
        f"  settings matter: {fmean(one.covered for one in varied):.1%} of intervals hold the truth, "
        f"the pick averages {fmean(one.share_of_best for one in varied):.3f} of the best, "
        f"in {fmean(one.launches for one in varied):.0f} launches"
    )
