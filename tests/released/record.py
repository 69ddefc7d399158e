"""Have a release write its folder of test data. README.md says how to run this."""

import ast
import inspect
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.request
from contextlib import redirect_stdout
from enum import Enum
from pathlib import Path
from unittest import mock

from typer.main import get_command
from workshop import RECORDED_IN, SERVERS, furnish, key_paths, rows, words

import mtptune
from mtptune import api
from mtptune.cli import app, main
from mtptune.launch.logs.diagnose import _WARNINGS
from tests.support.gguf_files import write_model

ROOT = Path(RECORDED_IN)
MODEL, DRAFT = f"{ROOT}/model.gguf", f"{ROOT}/draft.gguf"
IK, MAINLINE = (f"{ROOT}/{path} -m {MODEL} -c 1024 -t 1" for path in SERVERS.values())
# What the hardware would decide is fixed, so that every machine resumes with the same plan.
SWEEP = f"sweep {MODEL} --tokens 24 --set threads=1 --set batch_threads=1 --set ctx=1024"
OWN = f"--prompts {ROOT}/prompts.jsonl"
GRID = f"--grid {ROOT}/grid.yaml"
RUNS = {
    "search": f"{SWEEP} --engine mainline --workload edit --concurrency 2",
    "grid": f"{SWEEP} --engine ik --draft {DRAFT} {GRID} {OWN} --baseline '{IK}'",
    "drafter": f"{SWEEP} --engine ik --draft {DRAFT} --compare-drafter {OWN} --workload chat",
    "bench": f"bench '{MAINLINE}' 'OMP_NUM_THREADS=1 {IK} -rtr' --rounds 3 --tokens 24 --prompts prompts.txt",
    "ablate": f"ablate '{IK} -rtr' --tokens 24 {OWN} --workload chat",
    "sessions": f"{SWEEP} --engine mainline --no-draft --prompts {ROOT}/recording.jsonl --objective turn",
    "deep": f"bench '{MAINLINE}' '{IK} -rtr' --rounds 3 --tokens 24 --workload code --depth 256",
    "search-interrupted": f"{SWEEP} --engine ik --draft {DRAFT} --workload code",
    "grid-interrupted": f"{SWEEP} --engine ik --draft {DRAFT} {GRID} {OWN} --sampling temperature=0.7",
}
ENTRIES = "sweep --from swap.yaml --tokens 24 --workload edit --no-draft"
FINISHED = [name for name in RUNS if "interrupted" not in name]
GPU = "--profile ddr5-6000-8gb-gpu"
COSTS = (
    "--hourly-cost 1 --watts 200 --price-per-kwh 0.3 --hardware-price 900 --rented-hourly-cost 2 "
    "--rented-tps 90 --api-price 1"
)
QUERIES = [
    "probe --root machine --dmidecode dimms.txt",
    "engines",
    "engines list",
    f"engines add spare {SERVERS['ik']}",
    "engines remove mainline",
    "profiles",
    "profiles list",
    "profiles show profile.yaml",
    "profiles match profile.yaml",
    f"flags model.gguf --draft draft.gguf --engine ik {GPU}",
    "flags model.gguf --engine mainline --profile profile.yaml",
    f"estimate model.gguf --draft draft.gguf {GPU} --filled 512 --acceptance 0.7 {COSTS}",
    f"estimate --gb-per-token 4 --bandwidth-gbs 60 --layers 32 --kv-heads 8 --head-dim 128 {GPU}",
    f"check 'llama-server -m model.gguf -t 64 --draft-max 4 -rtr' --engine mainline {GPU}",
    f"check '{IK} -rtr' --engine ik --run",
    *(f"{RUNS[name]} --dry-run" for name in ("search", "bench", "ablate")),
    "report runs/bench runs/ablate",
    "export runs/grid",
    "share runs/search -o new.yaml",
    f"choose model.gguf draft.gguf --depth 512 --engine mainline {GPU}",
    f"check --file swap.yaml --engine mainline {GPU}",
    f"check --file swap.yaml --entry coder --engine mainline {GPU}",
    "check --log server.log",
    f"{ENTRIES} --dry-run",
    f"{RUNS['sessions']} --dry-run",
    "report entries",
    "export entries --into swap.yaml --dry-run",
    "export runs/grid --format compose",
]
BAD_INPUT = [
    "no-such-command",
    "flags",
    "flags absent.gguf",
    "flags grid.yaml",
    "flags model.gguf --no-such-option",
    "flags model.gguf --set threads=many",
    "flags model.gguf --set no_such_setting=1",
    "flags model.gguf --engine absent",
    "estimate --acceptance 2",
    "check --file absent.sh",
    f"check 'llama-server -m model.gguf -t many' --engine ik {GPU}",
    "probe --root absent",
    "profiles show absent",
    "profiles show grid.yaml",
    "engines add spare absent",
    "engines remove absent",
    "sweep model.gguf",
    "sweep model.gguf -o new --budget soon",
    "sweep model.gguf -o new --grid profile.yaml",
    "sweep model.gguf -o new --prompts absent.txt",
    "sweep model.gguf -o runs/bench",
    "bench",
    "ablate ''",
    "report absent",
    "report runs/grid --json --markdown",
    "export runs/grid --format absent",
    "export runs/grid-interrupted",
    "share runs/bench -o new.yaml",
    "launch absent.gguf",
    "choose",
    "choose absent.gguf",
    "choose model.gguf --prompts prompts.txt",
    "record --to 127.0.0.1:1 -o prompts.txt",
    "recheck absent",
    "recheck runs/grid-interrupted",
    "sweep --from absent.yaml -o new",
    "sweep --from swap.yaml --entry absent -o new",
    "sweep model.gguf -o new --depth deep",
    "export runs/grid --into absent.yaml",
    "export runs/grid --dry-run",
    "engines install absent",
]
FINDING_MAKERS = ("Finding", "_changed", "case.report")
FILES = {
    "grid.yaml": "# Both ways of drafting, and a batch that is too large.\nformat: mtptune-grid/1\n"
    "spec: [none, draft]\nubatch: 128, 384  # a list without brackets\n",
    "swap.yaml": f"# Two models.\nmodels:\n  coder:\n    env: [OMP_PROC_BIND=true]\n"
    f"    cmd: {MAINLINE} --port ${{PORT}} -np 1 --temp 0.2  # tuned by hand\n"
    f"  small:\n    cmd: {MAINLINE.replace(MODEL, DRAFT)} --port ${{PORT}}\n",
    "prompts.txt": "Name three rivers.\nSay why.\n---\nDescribe a café in winter.\n",
    "prompts.jsonl": "".join(
        json.dumps({"prompt": f"Sort {n} files.", "workload": "work", "top_k": 20})
        + "\n"
        + json.dumps({"messages": [{"role": "user", "content": f"Name {n} towns."}], "workload": "chat"})
        + "\n"
        for n in range(2, 5)
    ),
}


def run(command, expect=(0,)):
    out = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    try:
        with redirect_stdout(out):
            main(words(command, ROOT))
    except SystemExit as stop:
        code = stop.code or 0
    assert code in expect, (command, code)
    return code, out.buffer.getvalue().decode()


def ask(command):
    return json.loads(run(f"{command} --json", expect=(0, 1))[1])


def interrupt(command, folder):
    """Ctrl-C in the middle of a launch, in the second round of confirmation."""
    sync = os.fsync

    def synced(file):
        sync(file)
        last = rows(folder)[-1] if (folder / "samples.jsonl").exists() else {}
        if last.get("stage", "").startswith("confirm") and last["round"] == 1:
            os.fsync = sync
            signal.raise_signal(signal.SIGINT)

    with mock.patch("os.fsync", synced):
        run(command, expect=(130,))


def prepare(release):
    (release / "files").mkdir(parents=True)
    for name, text in FILES.items():
        (release / "files" / name).write_text(text)
    for name, layers in (("model", 4), ("draft", 1)):
        data = write_model(ROOT / f"{name}.gguf", layers=layers, vocab=64).read_bytes()
        (release / "files" / f"{name}.{len(data)}.header").write_bytes(data.rstrip(b"\0"))
    furnish(ROOT, release)
    machine = ask("probe --root machine")
    machine["memory"]["read_gbs"] = 40.0
    (ROOT / "home/profile.yaml").write_text(json.dumps(machine))
    for name, path in SERVERS.items():
        run(f"engines add {name} {ROOT}/{path}")
    (release / "files/home").mkdir()
    shutil.copy(ROOT / "home/engines.json", release / "files/home")


def record_requests(release):
    """Three chats of three turns each, through the release's own proxy."""

    def started(*args):
        command = [sys.executable, "-m", "mtptune", *args, "--port", "0", "--json"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    with started("launch", MODEL, "--engine", "mainline", "--set", "ctx=1024") as server:
        url = json.loads("".join(iter(server.stdout.readline, "}\n")) + "}")["url"]
        with started("record", "--to", url, "-o", "recording.jsonl") as proxy:
            said = next(line for line in proxy.stderr if line.startswith("Point your client"))
            for town in ("Lyon", "Graz", "Cork"):
                chat(f"{said.split()[4]}/v1/chat/completions", town)
            proxy.send_signal(signal.SIGINT)
            summary = json.loads(proxy.stdout.read())
        server.terminate()
    shutil.copy(ROOT / "recording.jsonl", release / "files")
    return summary


def chat(url, town):
    messages = [{"role": "system", "content": f"You know {town} well."}]
    for topic in ("river", "market", "weather"):
        messages.append({"role": "user", "content": f"Describe the {topic} of {town}."})
        body = json.dumps({"messages": messages, "max_tokens": 24}).encode()
        with urllib.request.urlopen(url, body) as reply:
            messages.append(
                {"role": "assistant", "content": json.load(reply)["choices"][0]["message"]["content"]}
            )


def record_runs(release):
    for name, command in RUNS.items():
        if name in FINISHED:
            run(f"{command} -o runs/{name}")
        else:
            interrupt(f"{command} -o runs/{name}", ROOT / "runs" / name)
    left_out = shutil.ignore_patterns("logs", "report.html", "samples.csv", ".lock")
    shutil.copytree(ROOT / "runs", release / "runs", ignore=left_out)
    run(f"{ENTRIES} -o entries")
    shutil.copytree(ROOT / "entries", release / "files/entries", ignore=left_out)
    shutil.copy(ROOT / "runs/search/logs/001.log", ROOT / "server.log")
    shutil.copy(ROOT / "server.log", release / "files")
    shutil.copytree(ask("recheck runs/search")["folder"], release / "files/rechecked", ignore=left_out)
    run("probe --root machine --dmidecode dimms.txt -o profile.yaml")
    text = (ROOT / "profile.yaml").read_text().replace("\ncpu:\n", "\ncpu:  # bought used\n")
    (ROOT / "profile.yaml").write_text(f"# The box under the stairs.\n{text}# Ask before changing this.\n")
    run("share runs/search -o profile.yaml")
    shutil.copy(ROOT / "profile.yaml", release / "files")


def answers():
    formats = ("sh", "systemd", "llama-swap", "preset", "compose")
    exports = [f"export runs/{name} --format {format_}" for name in FINISHED for format_ in formats]
    exports.append("export runs/grid --workload chat --name helper --port 9000")
    done = {command: run(command, expect=(0, 2)) for command in exports}
    return {
        "exports": {command: text for command, (code, text) in done.items() if code == 0},
        "shares": {name: ask(f"share runs/{name} -o shared-{name}.yaml")["result"] for name in FINISHED[:3]},
        "profile": ask("profiles show profile.yaml"),
        "entries": {"command": ENTRIES, "diff": ask("export entries --into swap.yaml --dry-run")["diff"]},
        "recording": ask(f"{RUNS['sessions']} --dry-run")["prompts"],
    }


def options(command, path=""):
    defaults = [param.default for param in command.params]
    choices = [choice.value for one in defaults if isinstance(one, Enum) for choice in type(one)]
    spellings = [
        name for param in command.params for name in (*param.opts, *getattr(param, "secondary_opts", ()))
    ]
    yield path, {"options": ["-h", *(name for name in spellings if name[0] == "-")], "choices": choices}
    for name, sub in getattr(command, "commands", {}).items():
        yield from options(sub, f"{path} {name}".strip())


def finding_ids():
    """Those that are written out in the source. A few more are put together from words."""
    ids = {warning[1] for warning in _WARNINGS}
    for file in Path(mtptune.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and call.args and ast.unparse(call.func) in FINDING_MAKERS:
                first = call.args[0]
                choices = (first.body, first.orelse) if isinstance(first, ast.IfExp) else (first,)
                ids |= {choice.value for choice in choices if isinstance(choice, ast.Constant)}
    return sorted(ids)


def api_entry(thing):
    if inspect.isfunction(thing):
        parameters = inspect.signature(thing).parameters.values()
        return {"parameters": [[str(p.replace(annotation=p.empty)), p.kind.name] for p in parameters]}
    if issubclass(thing, Exception):
        return {"bases": [base.__name__ for base in thing.__mro__]}
    return {"keys": list(thing.__annotations__)}


def launched():
    command = [sys.executable, "-m", "mtptune", "launch", "runs/grid", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        text = "".join(iter(process.stdout.readline, "}\n")) + "}"
        process.terminate()
    return json.loads(text)


def offered(recorded):
    def paths(data):
        return sorted(key_paths(data))

    def stored(name, file):
        return json.loads((ROOT / "runs" / name / file).read_text())

    def columns(file):
        return (ROOT / "runs/grid" / file).read_text().partition("\n")[0].split(",")

    codes = {command: run(command, expect=(1, 2))[0] for command in BAD_INPUT}
    registry = (ROOT / "home/engines.json").read_text()
    outputs = {}
    for command in QUERIES:
        outputs[command] = paths(ask(command))
        (ROOT / "home/engines.json").write_text(registry)
    return {
        "commands": dict(options(get_command(app))),
        "json": outputs,
        "launch": paths(launched()),
        "record": paths(recorded),
        "recheck": paths(ask("recheck runs/search")),
        "entries": paths(ask(f"{ENTRIES} -o entries")),
        "report": paths([ask(f"report runs/{name}") for name in RUNS]),
        "run.json": paths(stored("bench", "run.json") | {"profile": None}),
        "result.json": paths([stored(name, "result.json") for name in FINISHED]),
        "samples.jsonl": paths(rows(ROOT / "runs/bench")),
        "samples.csv": columns("samples.csv"),
        "summary.csv": columns("summary.csv"),
        "finding_ids": finding_ids(),
        "exit_codes": codes,
        "api": {name: api_entry(getattr(api, name)) for name in api.__all__},
    }


def record(release):
    ROOT.mkdir()
    os.chdir(ROOT)
    os.environ |= {"MTPTUNE_HOME": f"{ROOT}/home", "HOME": "/home/user", "USER": "user", "LOGNAME": "user"}
    try:
        with mock.patch("mtptune.probe.machine.LIVE_ROOT", ROOT / "machine"):
            prepare(release)
            recorded = record_requests(release)
            record_runs(release)
            for name, data in (("answers", {"runs": RUNS} | answers()), ("offered", offered(recorded))):
                (release / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")
    finally:
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
