"""Finding each tuner's pick, and timing them all again. Each step skips what its folder already holds."""

import json
import shlex
import shutil
import subprocess
import sys
import time

from benchmarks.tuners import packaged, replay
from benchmarks.tuners.cases import TOKENS, WORKLOADS
from mtptune.sweep.runs.folder import load_run, read_samples
from mtptune.sweep.workloads.builtin.prompts import builtin_prompt

WORK = ("--tokens", TOKENS, "--workload", ",".join(WORKLOADS))
SUBJECTS = 32  # of each built-in workload; searches begin at the first, and the last timing at the last


def mtptune(*args, module="mtptune"):
    command = [sys.executable, "-m", module, *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def grid(case):
    if not (case.folder / "grid" / "result.json").exists():
        (case.folder / "grid.yaml").write_text(json.dumps(case.grid))
        mtptune(
            "sweep", *case.subject, *WORK, "--grid", case.folder / "grid.yaml", "-o", case.folder / "grid"
        )


def peers(case):
    """They drive mainline's llama-bench with flags that ik's rejects, so one run serves both engines."""
    for name, tune in packaged.PEERS.items():
        if not (saved := peer_file(case, name)).exists():
            saved.write_text(json.dumps(tune(case.native_bin, case.model, saved.with_suffix(".log"))))


def peer_file(case, name):
    return case.out / f"{case.model.stem}-{name}.json"


def sweep(case):
    """In one go, as its wall time is a result."""
    folder, clock = case.folder / "sweep", case.folder / "clock.json"
    if clock.exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    began_s = time.monotonic()
    printed = mtptune("sweep", *case.subject, *WORK, "-o", folder, module="benchmarks.tuners.clocked")
    wall_s = time.monotonic() - began_s
    clock.write_text(json.dumps({"wall_s": wall_s} | json.loads(printed.splitlines()[-1])))


def picks(case):
    """In the order of the last timing, where the sweep stands beside those that it must match."""
    swept = load_run(case.folder / "sweep")
    found = {"defaults": _pick(case.command([]), 0, 0)}
    found["flags"] = _pick(json.loads(mtptune("flags", *case.subject, "--json"))["argv"], 0, 0)
    if (case.folder / "grid" / "result.json").exists():
        whole = load_run(case.folder / "grid")
        for name in replay.SAMPLERS:
            found[name] = replay.typical_pick(name, whole, swept.result.launches)
        # The grid's leader, even if its own confirmation was too short to prove it.
        found["grid"] = _pick(whole.result.comparisons[0].argv, whole.result.launches, whole.result.seconds)
    wall_s = json.loads((case.folder / "clock.json").read_text())["wall_s"]
    found["sweep"] = _pick(swept.result.best.argv, swept.result.launches, wall_s)
    for name in packaged.PEERS:
        peer = json.loads(peer_file(case, name).read_text())
        found[name] = _pick(case.command(peer["flags"]), peer["launches"], peer["seconds"])
    return found


def _pick(argv, launches, seconds):
    return {"argv": argv, "launches": launches, "seconds": seconds}


def retime(case):
    if (case.folder / "retime" / "result.json").exists():
        return
    found = picks(case)
    (case.folder / "picks.json").write_text(json.dumps(found, indent=2))
    seen = {sample.prompt for name in ("grid", "sweep") for sample in read_samples(case.folder / name)[0]}
    free = [n for n in reversed(range(SUBJECTS)) if not seen & {f"{name}-{n}" for name in WORKLOADS}]
    if len(free) < case.rounds:
        sys.exit(f"The searches left only {len(free)} subjects unseen. Ask for fewer --rounds.")
    unseen = [(name, number) for number in free[: case.rounds] for name in WORKLOADS]
    lines = (json.dumps({"workload": name, "prompt": builtin_prompt(name, n)}) for name, n in unseen)
    prompts = case.folder / "unseen.jsonl"
    prompts.write_text("\n".join(lines))
    commands = dict.fromkeys(shlex.join(pick["argv"]) for pick in found.values())
    timing = ("--prompts", prompts, "--tokens", TOKENS, "--rounds", case.rounds)
    mtptune("bench", *commands, *timing, "-o", case.folder / "retime")
