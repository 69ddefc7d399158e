"""How often the search is right, where true speeds are known: python -m benchmarks.simulated [SWEEPS]

It carries on from the results that are saved. Delete them after a change to the search.
"""

import csv
import random
import sys
import tempfile
from dataclasses import astuple, fields
from itertools import product
from pathlib import Path

import pandas as pd

from mtptune.sweep.strategies.search.strategy import Search
from tests.support.simulation import EVENS_OUT, GAINS_1_3, Score, World, score, space_for

RESULTS = Path(__file__).parent / "results" / "simulated.csv"
SWEEPS = int(sys.argv[1]) if sys.argv[1:] else 150
VARIED = None
CASES = {
    "nothing matters": ("ik", World(), {}),
    "settings matter": ("ik", VARIED, {}),
    "settings matter, mainline": ("mainline", VARIED, {}),
    "nothing matters, 4 times the noise": ("ik", World(), {"loudness": 4}),
    "settings matter, 4 times the noise": ("ik", VARIED, {"loudness": 4}),
    "1.3x, one passing fault": ("ik", GAINS_1_3, {"faulty_launch": True}),
    "6 mixed prompts, no gain": ("ik", EVENS_OUT, {"prompts": 6}),
    "6 mixed prompts, settings matter": ("ik", VARIED, {"prompts": 6}),
    "20 mixed prompts, settings matter": ("ik", VARIED, {"prompts": 20}),
}

if not RESULTS.exists():
    RESULTS.write_text(",".join(["case", "seed", *(field.name for field in fields(Score))]) + "\n")
done = set(pd.read_csv(RESULTS)[["case", "seed"]].itertuples(index=False, name=None))
with tempfile.TemporaryDirectory() as folder, RESULTS.open("a", buffering=1) as file:
    spaces = {dialect: space_for(Path(folder), dialect) for dialect in ("ik", "mainline")}
    for seed, (case, (dialect, world, options)) in product(range(SWEEPS), CASES.items()):
        if (case, seed) not in done:
            fault = {"faulty_launch": 1 + seed % 16} if "faulty_launch" in options else {}
            one = score(
                Search(spaces[dialect]), world or World.random(random.Random(seed)), seed, **options | fault
            )
            csv.writer(file, lineterminator="\n").writerow([case, seed, *(round(v, 4) for v in astuple(one))])
print(
    pd.read_csv(RESULTS)
    .groupby("case", sort=False)
    .agg({"seed": "count"} | {f.name: "mean" for f in fields(Score)})
    .round(3)
    .to_string()
)
