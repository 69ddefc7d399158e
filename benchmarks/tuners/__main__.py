"""mtptune against other ways of tuning: python -m benchmarks.tuners --ik PATH --release DIR -o DIR

Each model takes 10 to 30 minutes on each engine, on two cores. It needs the extra `benchmarks`, and the same
folder resumes. With no arguments, it prints the table from the results that are saved.
"""

import argparse
from pathlib import Path

from benchmarks.tuners import sampling, steps, table
from benchmarks.tuners.cases import ENGINES, MODELS, Case, model_file
from mtptune.launch.builds.install import install_native
from mtptune.launch.builds.registry import find_engine
from mtptune.probe.machine import current_profile

STEPS = {"sweep": steps.sweep, "release": steps.release, "grid": steps.grid, "retime": steps.retime}
ON_REQUEST = {"peers": steps.peers, "sampling": sampling.measure}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ik", help="ik_llama.cpp's llama-server, with llama-quantize beside it")
    parser.add_argument("--mainline", help="llama.cpp's llama-server; by default it is compiled")
    parser.add_argument("--release", type=Path, help="a checkout of 26daae6")
    parser.add_argument("-o", "--out", type=Path)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--steps", nargs="*", choices=STEPS | ON_REQUEST, default=STEPS)
    parser.add_argument("--rounds", type=int, default=5, help="of the last timing")
    args = parser.parse_args()
    if args.out and not (args.ik and args.release):
        parser.error("-o needs --ik and --release")

    for model in args.models if args.out else ():
        out, ik = args.out.absolute(), find_engine(args.ik).path
        current_profile()  # measured once on a machine, so it is no part of a sweep's time
        for engine in args.engines:
            server = (
                ik
                if engine == "ik"
                else (find_engine(args.mainline) if args.mainline else install_native()).path
            )
            file = model_file(model, ik.with_name("llama-quantize"), out)
            case = Case(engine, server, args.release.absolute(), file, out, args.rounds)
            case.folder.mkdir(parents=True, exist_ok=True)
            for step in args.steps:
                print(f"{case.name}: {step}", flush=True)
                (STEPS | ON_REQUEST)[step](case)
    print(table.markdown())


main()
