"""mtptune against other ways of tuning: python -m benchmarks.tuners --ik PATH -o DIR

It takes four hours or more on two cores, and needs the extra `benchmarks`. The same folder resumes.
"""

import argparse
from pathlib import Path

from benchmarks.tuners import sampling, steps, table
from benchmarks.tuners.cases import ENGINES, MODELS, Case, model_file
from mtptune.launch.builds.install import install_native
from mtptune.launch.builds.registry import find_engine
from mtptune.probe.machine import current_profile

STEPS = {
    "grid": steps.grid,
    "peers": steps.peers,
    "sweep": steps.sweep,
    "retime": steps.retime,
    "sampling": sampling.measure,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ik", required=True, help="ik_llama.cpp's llama-server")
    parser.add_argument("-o", "--out", required=True, type=Path)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--rounds", type=int, default=6, help="of the last timing")
    args = parser.parse_args()

    out, native = args.out.absolute(), install_native().path
    servers = {"ik": find_engine(args.ik).path, "native": native}
    current_profile()  # measured once on a machine, so it is no part of a sweep's time
    cases = [
        Case(engine, servers[engine], native.parent, model_file(model, native.parent, out), out, args.rounds)
        for model in args.models
        for engine in args.engines
    ]
    for case in cases:
        case.folder.mkdir(parents=True, exist_ok=True)
        for step in args.steps:
            print(f"{case.name}: {step}", flush=True)
            STEPS[step](case)
    print(table.markdown([case for case in cases if (case.folder / "retime" / "result.json").exists()]))


main()
