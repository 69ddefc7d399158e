"""Helpers for tests that run a sweep and read its folder."""

import json
import subprocess
import sys
import time

import psutil

# One thread, as two spinning threads crawl on a busy machine.
QUICK = ("--tokens", 24, "--workload", "code,prose", "--set", "threads=1", "--set", "ctx=1024")
GREEDY = ("--sampling", "temperature=0")


def rows(folder):
    path = folder / "samples.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def write_grid(folder, text):
    (folder / "grid.yaml").write_text(text)
    return folder / "grid.yaml"


def start(*args, **options):
    command = [sys.executable, "-m", "mtptune", *map(str, args)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **streams | options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def servers_of(process):
    """The servers that this mtptune is measuring."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            if "--port" in child.cmdline() and "llama-server" in child.name():
                found.append(child)
        except psutil.Error:
            continue
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
