"""The demo as a new user runs it, several times: python -m benchmarks.demo DIR [RUNS]

The first run starts from a fresh clone and an empty home in DIR. retime.py then checks each winner.
Runs that are in the results already are not repeated.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.retime import retime, unseen_prompts

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results/demo.jsonl"
RETIME_ROUNDS = 4
GAIN = ("gain", "gain_low", "gain_high")


def run_demo(folder, number):
    clone, run = folder / "clone", folder / f"run-{number}"
    is_fresh = not clone.exists()
    if is_fresh:
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    env = os.environ | {"MTPTUNE_HOME": str(folder / "home"), "PYTHONPATH": ""}
    started_s = time.monotonic()
    subprocess.run([sys.executable, "run.py", "demo", "-o", run], cwd=clone, env=env, check=True)
    seconds = round(time.monotonic() - started_s)
    result = json.loads((run / "result.json").read_text())
    best = result["best"]
    return {
        "fresh": is_fresh,
        "seconds": seconds,
        "engine": best["engine"],
        "winner": best["label"],
        "baseline_decode_tps": result["baseline"]["decode_tps"],
        "reported": [best[key] for key in GAIN],
        "by_workload": {name: [own[key] for key in GAIN] for name, own in best["gain_by_workload"].items()},
        "retimed": retime(run, unseen_prompts(run, RETIME_ROUNDS)) if best["verdict"] == "faster" else None,
    }


def main(folder, runs):
    done = len(RESULTS.read_text().splitlines()) if RESULTS.exists() else 0
    for number in range(done, runs):
        row = json.dumps(run_demo(folder, number))
        with RESULTS.open("a") as file:
            print(row, file=file)
    print(RESULTS.read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 5)
