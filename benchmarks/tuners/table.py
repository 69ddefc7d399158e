"""The figures, as the table in docs/benchmarks.md."""

import json
from operator import attrgetter
from pathlib import Path
from statistics import median

from benchmarks.tuners.cases import WORKLOADS
from mtptune.sweep.samples.sample import Sample
from mtptune.sweep.samples.stats import level, ratio

RESULTS = Path(__file__).parents[1] / "results" / "tuners"
SPEED = attrgetter("decode_tps")
SLOW_LOAD_S = 120


def shown(estimate):
    if estimate is None or (bounds := estimate.interval()) is None:
        return "unknown"
    return "{:.2f} ({:.2f}-{:.2f})".format(estimate.value, *bounds)


def column(picks):
    def samples(name, only=None):
        return [
            Sample(
                config=name,
                engine="",
                status="ok",
                trial=str(n),
                round=n,
                workload=kind,
                prompt=kind,
                decode_tps=tps,
            )
            for n, kind, tps in picks[name]["timed"]
            if only in (None, kind)
        ]

    def over(name, other, workload=None):
        return ratio(samples(name, workload), samples(other), SPEED)

    def cell(name, other, workload=None):
        return (
            "1, the same command"
            if picks[name]["argv"] == picks[other]["argv"]
            else shown(over(name, other, workload))
        )

    def slow_s(pick):
        return pick["seconds"] - pick["loading_s"] + SLOW_LOAD_S * pick["launches"]

    sweep, probes = picks["sweep"], [name for name, pick in picks.items() if "predicted" in pick]
    tuners = [name for name in picks if name not in ("defaults", "plain", *probes)]
    cells = {"Engine defaults, tokens/s": f"{level(samples('defaults'), SPEED).value:.1f}"}
    for name in tuners:
        pick = picks[name]
        cost = f"; {pick['launches']} launches, {pick['seconds'] / 60:.1f} min" if "launches" in pick else ""
        cells[f"{name} over defaults"] = cell(name, "defaults") + cost
    cells |= {f"sweep over {name}": cell("sweep", name) for name in tuners if name not in ("sweep", "flags")}
    cells |= {f"sweep over defaults, {name}": cell("sweep", "defaults", name) for name in WORKLOADS}
    cells["Launches to the first confirmed answer"] = str(sweep["launches_to_first_answer"])
    cells["Time over 26daae6's, were a load two minutes"] = f"{slow_s(sweep) / slow_s(picks['26daae6']):.2f}"
    cells |= {
        f"{name}: predicted; measured": f"{picks[name]['predicted']:.2f}; {cell(name, 'plain')}"
        for name in probes
    }
    cells["Median error"] = (
        f"{median(abs(picks[n]['predicted'] / over(n, 'plain').value - 1) for n in probes):.0%}"
    )
    cells["mtptune's own CPU time, of the sweep's"] = f"{sweep['own_cpu_s'] / sweep['wall_s']:.1%}"
    return cells


def markdown():
    saved = {
        path.stem: map(json.loads, path.read_text().splitlines()) for path in sorted(RESULTS.glob("*.jsonl"))
    }
    columns = [column({pick["name"]: pick for pick in picks}) for picks in saved.values()]
    names = dict.fromkeys(name for cells in columns for name in cells)
    rows = [["", *saved], ["---"] * (1 + len(saved))]
    rows += [[name, *(cells.get(name, "not run") for cells in columns)] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
