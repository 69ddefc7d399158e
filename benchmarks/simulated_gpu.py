"""Proposals and sweeps on simulated cards that fill up: python -m benchmarks.simulated_gpu [SWEEPS]"""

import json
import random
import sys
from itertools import product
from pathlib import Path
from statistics import fmean

from mtptune.flags.tables.settings import Settings
from mtptune.sweep.strategies.search.strategy import Search
from tests.support.blank_models import BIG_MOE, HYBRID_DENSE, HYBRID_MOE
from tests.support.gpu_simulation import Rig, RigPool, Weights
from tests.support.simulation import lab_for

RESULTS = Path(__file__).parent / "results" / "simulated_gpu.jsonl"
SWEEPS = int(sys.argv[1]) if sys.argv[1:] else 6
CASES = {
    "19 GiB MoE, 8 GiB card": (HYBRID_MOE, ((8192, 450),)),
    "15 GiB dense, 8 GiB card": (HYBRID_DENSE, ((8192, 450),)),
    "15 GiB dense, 16 GiB card": (HYBRID_DENSE, ((16384, 700),)),
    "67 GiB MoE, two of 24 GiB": (BIG_MOE, ((24576, 936), (24576, 936))),
    "19 GiB MoE, 6 and 12 GiB": (HYBRID_MOE, ((6144, 300), (12288, 900))),
}


def sweep(case, dialect, seed):
    """What is in no buffer differs from machine to machine, and one in four shows no VRAM figure."""
    rng, (shape, cards) = random.Random(seed), CASES[case]
    quality = rng.uniform(0.65, 0.85)
    acceptance = tuple(min(0.95, quality + shift) for shift in (0.1, 0.05, -0.1, 0))
    rig = Rig(
        Weights(shape), dialect, cards, rng.uniform(250, 550), rng.uniform(50, 450), acceptance, seed % 4 > 0
    )
    pool = RigPool(rig, seed)
    result = Search(rig.space()).run(lab_for(pool))
    pick = pool.as_launched(Settings(**result.best.settings))
    return {
        "share_of_best": round(rig.true_tps(pick) / rig.best_tps(pick.ctx), 4),
        "fits": rig.fits(pick),
        "launches": pool.launches,
        "pick": pick.given(),
    }


rows = [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []
for seed, case, dialect in product(range(SWEEPS), CASES, ("ik", "mainline")):
    key = {"case": case, "dialect": dialect, "seed": seed}
    if not any(key.items() <= row.items() for row in rows):
        rows.append(key | sweep(case, dialect, seed))
        with RESULTS.open("a") as file:
            file.write(json.dumps(rows[-1]) + "\n")
for case in [*CASES, None]:
    own = [row for row in rows if case in (None, row["case"])]
    print(
        f"| {case or 'All'} | {len(own)} | {fmean(row['share_of_best'] >= 0.97 for row in own):.0%} "
        f"| {fmean(row['share_of_best'] for row in own):.3f} | "
        f"{min(row['share_of_best'] for row in own):.3f} "
        f"| {sum('mtp' in row['pick'].get('spec', '') for row in own)} | "
        f"{sum(not row['fits'] for row in own)} "
        f"| {fmean(row['launches'] for row in own):.0f} |"
    )
