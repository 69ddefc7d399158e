"""Record what the planning commands answer, to prove that a change to the code alters none of it.

    python -m benchmarks.behaviour record before.json
    python -m benchmarks.behaviour record after.json
    python -m benchmarks.behaviour compare before.json after.json

It covers flags, estimate, check and sweep --dry-run, over header-only models, the bundled machines and every
dialect. The commands of ../shared/field are checked too, where that folder exists.
"""

import contextlib
import io
import json
import os
import random
import re
import shlex
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from unittest import mock

import yaml

from mtptune.cli import main
from tests.support import gguf_files as files
from tests.support.fake_server import write_fake_server

ROOT = Path(__file__).parents[1]
DIALECTS = ("ik", "ik-june", "mainline-9222", "mainline")
MACHINES = sorted(path.stem for path in (ROOT / "profiles").glob("*.yaml"))
SHAPES = {
    "dense": files.DENSE_8B,
    "large": files.DENSE_70B,
    "moe": files.MOE_30B,
    "mtp": files.HYBRID_MTP_27B,
    "moe-mtp": files.MOE_30B | {"arch": "glm4moe", "mtp": 1},
    "mla": files.MLA_16B,
    "sliding": files.DENSE_8B | {"arch": "gemma3", "tied": True, "keys": {"attention.sliding_window": 1024}},
    "small": {},
    "eagle": {"arch": "eagle3"},
    "dflash": {"arch": "dflash"},
}
MODELS = list(SHAPES)[:7]
DRAFTERS = (None, None, None, "small", "small", "eagle", "dflash")
SETTINGS = """threads=5 threads=99 batch_threads=13 ctx=65536 batch=256 ubatch=1024 slots=4 gpu_layers=0
gpu_layers=20 cpu_moe=all cpu_moe=10 merge_up_gate=on mlock=on mmap=off mmap=on repack=on repack=off
flash_attn=off mla=0 mla=1 kv_type=q8_0 kv_type=q5_0 kv_type=q6_0 kv_offload=off numa=interleave numa=isolate
numa_node=0 spec=none spec=mtp spec=ngram spec=ngram+draft spec=ngram+mtp spec=ngram-simple draft_len=1
draft_len=12 draft_p_min=0.5 ngram_match=8 drafter_on=cpu drafter_on=hybrid drafter_threads=4""".split()  # noqa: SIM905
FLAGS = r"""-t 11;-t 64
-tb 8;-c 200000;-b 256 -ub 1024;-ub 4096 -b 4096;-np 4;-ngl 99;-ngl 0;-cmoe;-ncmoe 9;-muge
--mlock;--no-mmap;-rtr;--no-repack;-fa off;-fa;-mla 0;-mla 3;-amb 512;-ctk q8_0;-ctv q8_0;-ctk q5_0 -ctv q5_0
-nkvo;--numa distribute;--spec-type mtp;--spec-type draft-mtp;--spec-type ngram-mod;--draft-max 12;-mtp
--spec-type mtp:n_max=1,p_min=0.5;--draft-p-min 0.5;-td 4;-cd 512;--spec-autotune;-ngld 99;-sm graph -smgs
-sm tensor;-ts 1,1;--fit;--fit-margin 512;-ot exps=CPU;-ot ffn_up_exps=CUDA0;-dev none;--swa-full;-thp;-ger
--swa-compress;--rope-cache;-C 0xff;-cram -1;--host 0.0.0.0;--spec-synth-len 3;--cpu-mtp;-fmoe;--jinja"""


def run(*args):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), contextlib.suppress(SystemExit):
        main([*args, "--json"])
    return json.loads(out.getvalue()) if out.getvalue() else {"error": " ".join(err.getvalue().split())}


def planning(chance):
    for model, machine, dialect in product(MODELS, MACHINES, DIALECTS):
        where = ["--profile", machine, "--engine", dialect]
        yield ["flags", f"{model}.gguf", *where]
        drafter = chance.choice(DRAFTERS)
        fixed = [word for one in chance.sample(SETTINGS, chance.randint(1, 3)) for word in ("--set", one)]
        command = chance.choice(["flags", "flags", "estimate"])
        yield [command, f"{model}.gguf", *where, *fixed, *(["--draft", f"{drafter}.gguf"] if drafter else [])]


def checking(chance):
    for _ in range(700):
        flags = chance.sample(re.split("[;\n]", FLAGS), chance.randint(1, 5))
        drafter = chance.choice(DRAFTERS)
        words = [f"llama-server -m {chance.choice([*MODELS, 'absent'])}.gguf", *flags]
        where = ["--profile", chance.choice(MACHINES), "--engine", chance.choice(DIALECTS)]
        yield ["check", " ".join(words + [f"-md {drafter}.gguf"] * bool(drafter)), *where]
    field = ROOT.parent / "shared/field/commands.yaml"
    for entry, dialect in product(yaml.safe_load(field.read_text()) if field.exists() else (), DIALECTS):
        for where in ([], ["--profile", "ddr5-6000-24gb-gpu"]):
            yield ["check", entry["command"], "--engine", dialect, *where]


def dry_runs(chance):
    """Each plans for a bundled machine, as if it were this one."""
    Path("grid.yaml").write_text("threads: [2, 4]\nspec: [none, ngram]\nflash_attn: [on, off]\n")
    modes = ([], [], ["--objective", "latency"], ["--grid", "grid.yaml"], ["--compare-drafter"])
    readers = [m for name, m in sys.modules.items() if name.startswith("mtptune.sweep")]
    (reader,) = (module for module in readers if hasattr(module, "current_profile"))
    for machine, family, model in product(MACHINES, ("ik", "mainline"), ("dense", "moe", "mtp", "mla")):
        profile = reader.Profile.model_validate(run("profiles", "show", machine))
        engine = f"{family}-{len(profile.gpus)}/llama-server"
        if not Path(engine).exists():
            write_fake_server(engine, family=family, gpus=["Card"] * len(profile.gpus))
        options = chance.choice(modes) + chance.choice([[], ["--draft", "small.gguf"]])
        with mock.patch.object(reader, "current_profile", return_value=profile):
            yield ["sweep", f"{model}.gguf", "--engine", engine, "--dry-run", *options, "-o", machine]


def record(path):
    answers = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["MTPTUNE_HOME"] = folder
        for name, shape in SHAPES.items():
            files.write_model(f"{name}.gguf", **shape)
        run("sweep", "--dry-run")  # loads the modules that dry_runs looks through
        for cases in (planning, checking, dry_runs):
            for args in cases(random.Random(0)):
                answers[shlex.join(args)] = run(*args)
    path.write_text(json.dumps(answers).replace(folder, "."))


def leaves(value, where=""):
    if isinstance(value, dict):
        for key, part in value.items():
            yield from leaves(part, f"{where}.{key}")
    elif where.endswith(".findings"):  # their order, within one severity, means nothing
        for finding in value:
            yield f"{where}.{finding['id']}", f"{finding['severity']}: {finding['message']} {finding['fix']}"
    elif where.endswith(".flags"):
        for flag in value:
            yield from leaves({key: flag[key] for key in ("verdict", "why")}, f"{where}.{flag['words'][0]}")
    elif where != ".command":  # argv says the same
        yield where, round(value, 6) if isinstance(value, float) else value


def compare(before, after):
    """One example of each kind of difference."""
    old, new = (json.loads(path.read_text()) for path in (before, after))
    kinds = defaultdict(list)
    for case in old:
        then, now = dict(leaves(old[case])), dict(leaves(new[case]))
        for key in then | now:
            if then.get(key) != now.get(key):
                kinds[case.split()[0] + key].append((case, then.get(key), now.get(key)))
    for kind, found in sorted(kinds.items()):
        case, then, now = min(found, key=lambda one: len(one[0]))
        print(f"{kind} ({len(found)}): {case[:200]}\n  - {str(then)[:250]}\n  + {str(now)[:250]}")
    changed = {case for found in kinds.values() for case, *_ in found}
    print(f"{len(changed)} of {len(old)} answers differ")
    return bool(changed)


if __name__ == "__main__":
    sys.exit({"record": record, "compare": compare}[sys.argv[1]](*(Path(p).absolute() for p in sys.argv[2:])))
