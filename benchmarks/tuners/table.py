"""The figures, as the table in docs/benchmarks.md."""

import json
import shlex
from operator import attrgetter
from statistics import fmean

from benchmarks.tuners.cases import WORKLOADS
from benchmarks.tuners.packaged import PEERS
from mtptune.sweep.runs.folder import load_run
from mtptune.sweep.samples.sample import grouped
from mtptune.sweep.samples.stats import Estimate, level, ratio

SPEED = attrgetter("decode_tps")


def shown(estimate, digits=2):
    if estimate is None or (bounds := estimate.interval()) is None:
        return "unknown"
    return "{:.{d}f} ({:.{d}f}-{:.{d}f})".format(estimate.value, *bounds, d=digits)


class Timing:
    def __init__(self, case):
        self.picks = json.loads((case.folder / "picks.json").read_text())
        commands = list(dict.fromkeys(shlex.join(pick["argv"]) for pick in self.picks.values()))
        ids = ["baseline", *(f"command-{number}" for number in range(2, len(commands) + 1))]
        samples = grouped(load_run(case.folder / "retime").samples, attrgetter("config"))
        self.samples = {
            name: samples[ids[commands.index(shlex.join(pick["argv"]))]] for name, pick in self.picks.items()
        }

    def of(self, name, workload=None):
        return [sample for sample in self.samples[name] if workload in (None, sample.workload)]

    def over(self, name, other, workload=None):
        return ratio(self.of(name, workload), self.of(other), SPEED)

    def cell(self, name, other, workload=None):
        same = self.picks[name]["argv"] == self.picks[other]["argv"]
        return "1, the same command" if same else shown(self.over(name, other, workload))

    def best_peer(self, workload):
        """Of those whose pick ran."""
        gains = {name: gain for name in PEERS if (gain := self.over("sweep", name, workload))}
        return min(gains, key=lambda name: gains[name].value)


def column(case):
    timing = Timing(case)
    picks = timing.picks
    cells = {"Engine defaults, tokens/s": f"{level(timing.of('defaults'), SPEED).value:.1f}"}
    for name, pick in list(picks.items())[1:]:
        cost = f"; {pick['launches']} launches, {pick['seconds'] / 60:.1f} min" if pick["launches"] else ""
        cells[f"{name} over defaults"] = timing.cell(name, "defaults") + cost
    if "grid" in picks:
        cells["Sweep over the grid's best"] = timing.cell("sweep", "grid")
        share = picks["sweep"]["launches"] / picks["grid"]["launches"]
        cells["Sweep's launches over the grid's"] = f"{share:.2f}"
    for workload in WORKLOADS:
        cells[f"Sweep over the best peer, {workload}"] = timing.cell(
            "sweep", timing.best_peer(workload), workload
        )
    losses = [
        f"{name} on {workload}"
        for name in picks
        for workload in WORKLOADS
        if (gain := timing.over("sweep", name, workload)) and gain.verdict() == "slower"
    ]
    cells["Measurably faster than the sweep"] = ", ".join(losses) or "none"
    clock = json.loads((case.folder / "clock.json").read_text())
    cells["Own work, of the sweep's time"] = f"{1 - clock['waiting_s'] / clock['wall_s']:.1%}"
    if (saved := case.folder / "sampling.json").exists():
        watched = json.loads(saved.read_text())
        cells["Speed with sampling over without"] = shown(Estimate(tuple(watched["logs"])), 3)
        cells["The sampler's share of a core"] = f"{fmean(watched['core_shares']):.2%}"
    return cells


def markdown(cases):
    columns = [column(case) for case in cases]
    names = dict.fromkeys(name for cells in columns for name in cells)
    rows = [["", *(case.name for case in cases)], ["---"] * (1 + len(cases))]
    rows += [[name, *(cells.get(name, "not run") for cells in columns)] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
