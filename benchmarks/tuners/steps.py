"""Finding each tuner's pick, and timing them all again. Each step skips what its folder already holds."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from operator import attrgetter
from pathlib import Path

from benchmarks.tuners import packaged, replay
from benchmarks.tuners.cases import TOKENS, WORKLOADS
from benchmarks.tuners.table import RESULTS
from mtptune.launch.builds.install import install_native
from mtptune.sweep.measure.config import describe
from mtptune.sweep.runs.folder import load_run, read_samples
from mtptune.sweep.samples.sample import CONFIRM, grouped
from mtptune.sweep.workloads.builtin.prompts import builtin_prompt

WORK = ("--tokens", TOKENS, "--workload", ",".join(WORKLOADS))
SEARCH = (*WORK, "--budget", "5m")
SUBJECTS = 32  # of each built-in workload; searches begin at the first, and the last timing at the last


def mtptune(*args, module="mtptune", checkout=None):
    command = [sys.executable, "-m", module, *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=checkout).stdout


def grid(case):
    if not (case.folder / "grid" / "result.json").exists():
        (case.folder / "grid.yaml").write_text(json.dumps(case.grid))
        mtptune(
            "sweep", *case.subject, *SEARCH, "--grid", case.folder / "grid.yaml", "-o", case.folder / "grid"
        )


def peers(case):
    """They drive mainline's llama-bench with flags that ik's rejects, so one run serves both engines."""
    for name, tune in packaged.PEERS.items():
        if not (saved := peer_file(case, name)).exists():
            saved.write_text(
                json.dumps(tune(install_native().path.parent, case.model, saved.with_suffix(".log")))
            )


def peer_file(case, name):
    return case.out / f"{case.model.stem}-{name}.json"


def sweep(case):
    """In one go, as its wall time is a result."""
    folder, clock = case.folder / "sweep", case.folder / "clock.json"
    if clock.exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    began_s = time.monotonic()
    printed = mtptune("sweep", *case.subject, *SEARCH, "-o", folder, module="benchmarks.tuners.clocked")
    wall_s = time.monotonic() - began_s
    clock.write_text(json.dumps({"wall_s": wall_s} | json.loads(printed.splitlines()[-1])))


def release(case):
    mtptune("sweep", *case.subject, *SEARCH, "-o", case.folder / "release", checkout=case.release)


def picks(case):
    """In the order of the last timing, where the sweep stands beside those that it must match."""
    swept, released = (load_run(case.folder / name) for name in ("sweep", "release"))
    found = {"defaults": {"argv": swept.result.baseline.argv}}
    found["flags"] = {"argv": json.loads(mtptune("flags", *case.subject, "--json"))["argv"]}
    if (case.folder / "grid").exists():
        whole = load_run(case.folder / "grid")
        found["random"] = replay.typical_pick(whole, swept.result.seconds)
        # The grid's leader, even if its own confirmation was too short to prove it.
        found["grid"] = _cost(whole) | {"argv": whole.result.comparisons[0].argv}
    found["sweep"] = _cost(swept) | json.loads((case.folder / "clock.json").read_text())
    found["26daae6"] = _cost(released)
    for name in packaged.PEERS:
        if (saved := peer_file(case, name)).exists():
            peer = json.loads(saved.read_text())
            found[name] = peer | {"argv": case.command(peer.pop("flags"))}
    plain = _estimate(case, {"spec": "none"})
    found["plain"] = {"argv": plain["argv"]}
    for probe in case.probes:
        answer = _estimate(case, probe)
        found[describe(probe)] = {"argv": answer["argv"], "predicted": answer["speedup"] / plain["speedup"]}
    return found


def _estimate(case, settings):
    return json.loads(
        mtptune("estimate", case.folder / "sweep", "--json", *(f"--set={k}={v}" for k, v in settings.items()))
    )


def _cost(run):
    """Also up to the end of the first confirmation, when there is an answer on disk."""
    answered = max(sample.launch for sample in run.samples if sample.stage == CONFIRM)
    loads_s = {sample.launch: sample.load_s or 0 for sample in run.samples}
    return {
        "argv": run.result.best.argv,
        "launches": run.result.launches,
        "seconds": run.result.seconds,
        "loading_s": sum(loads_s.values()),
        "launches_to_first_answer": answered,
    }


def retime(case):
    found = picks(case)
    seen = {
        sample.prompt
        for name in ("grid", "sweep", "release")
        for sample in read_samples(case.folder / name)[0]
    }
    free = [n for n in reversed(range(SUBJECTS)) if not seen & {f"{name}-{n}" for name in WORKLOADS}]
    if len(free) < case.rounds:
        sys.exit(f"The searches left only {len(free)} subjects unseen. Ask for fewer --rounds.")
    unseen = [(name, number) for number in free[: case.rounds] for name in WORKLOADS]
    lines = (json.dumps({"workload": name, "prompt": builtin_prompt(name, n)}) for name, n in unseen)
    prompts = case.folder / "unseen.jsonl"
    prompts.write_text("\n".join(lines))
    commands = list(dict.fromkeys(shlex.join(pick["argv"]) for pick in found.values()))
    timing = ("--prompts", prompts, "--tokens", TOKENS, "--rounds", case.rounds)
    mtptune("bench", *commands, *timing, "-o", case.folder / "retime")

    samples = grouped(load_run(case.folder / "retime").samples, attrgetter("config"))
    ids = dict(
        zip(commands, ["baseline", *(f"command-{n + 2}" for n in range(len(commands) - 1))], strict=True)
    )
    for pick in found.values():
        timed = [s for s in samples[ids[shlex.join(pick["argv"])]] if s.status == "ok"]
        pick["timed"] = [[s.round, s.workload, round(s.decode_tps, 2)] for s in timed]
        pick["argv"] = shlex.join(Path(word).name for word in pick["argv"])
    RESULTS.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"name": name} | pick) + "\n" for name, pick in found.items())
    (RESULTS / f"{case.name}.jsonl").write_text("".join(lines))
