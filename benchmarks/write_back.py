"""The time of `export --into` for a llama-swap file of many winners: python -m benchmarks.write_back"""

import json
import shutil
import tempfile
import time
from pathlib import Path

from mtptune.deploy.write_back import rewrite
from mtptune.sweep.runs.entries import write_entries

ROOT = Path(__file__).parents[1]
RUN = ROOT / "tests/released/4c2eefa/files/entries/coder"
RESULTS = ROOT / "benchmarks/results/write_back.json"
REPEATS = 3


def seconds(folder, count):
    program, *args = json.loads((RUN / "result.json").read_text())["baseline"]["argv"]
    names = [f"model-{number}" for number in range(count)]
    write_entries(folder, {name: shutil.copytree(RUN, folder / name) for name in names})
    models = "".join(f"  {name}:\n    cmd: ${{server}} {' '.join(args)}\n" for name in names)
    (path := folder / "swap.yaml").write_text(f"macros:\n  server: {program}\nmodels:\n{models}")
    times = []
    for _ in range(REPEATS):
        started_s = time.perf_counter()
        assert rewrite(folder, path, names=[]).changed == names
        times.append(time.perf_counter() - started_s)
    return round(min(times), 2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {count: seconds(Path(scratch, str(count)), count) for count in (30, 300)}
    RESULTS.write_text(json.dumps({"seconds_by_entries": found}) + "\n")
    print(found)
