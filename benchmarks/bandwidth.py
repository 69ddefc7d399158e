"""The probe against its yardsticks: a tuned C read kernel, five seconds, and a bare `import typer`.

Needs Linux and a C compiler. Run it on an idle machine.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mtptune.probe.bandwidth import buffer_bytes, spread_cpus
from mtptune.probe.machine import LIVE_ROOT, probe_machine
from mtptune.probe.sysfs import Tree
from mtptune.probe.topology import read_cpuinfo, read_topology

ROUNDS = 5
START_ROUNDS = 15
MTPTUNE = [sys.executable, "-m", "mtptune"]


def timed(argv):
    start = time.perf_counter()
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, done.stdout


def compile_kernel(folder):
    source, binary = Path(__file__).with_name("read_kernel.c"), Path(folder) / "read_kernel"
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-O3", "-march=native", "-pthread", source, "-o", binary], check=True)
    return binary


def compare_bandwidth(kernel):
    """The real command and the C kernel take turns, on the same CPUs and the same amount of memory."""
    profile, root = probe_machine(measure=False), Tree(LIVE_ROOT)
    cpus = spread_cpus(profile, read_topology(root, read_cpuinfo(root)))
    mib = buffer_bytes(profile, len(cpus), len(profile.numa)) >> 20
    seconds, kernels, pairs = [], set(), {}
    for _ in range(ROUNDS):
        elapsed_s, output = timed([*MTPTUNE, "probe", "--json"])
        memory = json.loads(output)["memory"]
        seconds.append(elapsed_s)
        kernels.add(memory["read_kernel"])
        for point in memory["read_by_threads"]:
            _, lines = timed([kernel, str(mib), *map(str, cpus[: point["threads"]])])
            c_gbs = max(float(line.split()[1]) for line in lines.splitlines())
            pairs.setdefault(point["threads"], []).append((point["read_gbs"], c_gbs))

    print(f"{profile.cpu.model}, {mib} MiB, medians of {ROUNDS} rounds; probe used {', '.join(kernels)}")
    print("threads  probe GB/s  C GB/s  ratio (range); target 0.90 or more")
    for threads, rates in pairs.items():
        ours, theirs = (statistics.median(side) for side in zip(*rates, strict=True))
        ratios = [a / b for a, b in rates]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{threads:7}  {ours:10.1f}  {theirs:6.1f}  {spread}")
    print(
        f"whole probe: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s; target under 5"
    )


def compare_start():
    commands = ([*MTPTUNE, "--help"], [sys.executable, "-c", "import typer"])
    rounds = [[timed(argv)[0] for argv in commands] for _ in range(START_ROUNDS)]
    ours, bare = (statistics.median(side) for side in zip(*rounds, strict=True))
    print(
        f"--help {ours * 1000:.0f} ms, import typer {bare * 1000:.0f} ms: {ours / bare:.2f} times; target 3"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MTPTUNE_HOME"] = scratch
        compare_bandwidth(compile_kernel(scratch))
        compare_start()
