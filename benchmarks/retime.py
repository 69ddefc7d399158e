"""Check a run's gain without mtptune's measuring code: python benchmarks/retime.py DIR [ROUNDS]

It starts the two commands itself, asks through the chat endpoint with prompts that the run never saw, and
times the stream by its own clock. It suits a run on the built-in workloads whose objective is decode speed.
"""

import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from scipy.stats import t as student

from mtptune.sweep.workloads.builtin.prompts import builtin_prompt

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def decode_tps(port, prompt, tokens, sampling):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
    body |= {**sampling, "stream": True, "stream_options": {"include_usage": True}}
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    first = None
    with OPENER.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=600) as reply:
        for line in reply:
            event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            if any(choice["delta"].get("content") for choice in event.get("choices", ())):
                first = first or time.perf_counter()
            if event.get("usage"):
                count, last = event["usage"]["completion_tokens"], time.perf_counter()
    return (count - 1) / (last - first)


def wait_until_ready(server, port):
    while server.poll() is None:
        try:
            return OPENER.open(f"http://127.0.0.1:{port}/health", timeout=2).close()
        except OSError:
            time.sleep(0.2)
    sys.exit("The server did not start.")


def launch(entry, prompts, tokens, sampling):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    argv = [*entry["argv"], "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(argv, env=os.environ | entry["env"], cwd=scratch, **quiet) as server,
    ):
        try:
            wait_until_ready(server, port)
            decode_tps(port, "Count from one to twenty in words.", 16, sampling)
            return [decode_tps(port, prompt, tokens, sampling) for prompt in prompts]
        finally:
            server.kill()


def unseen_prompts(folder, rounds):
    """Return the prompts of each round, from the built-in workloads that the run timed."""
    names = list(json.loads((folder / "result.json").read_text())["by_workload"])
    seen = {json.loads(line)["prompt"] for line in (folder / "samples.jsonl").read_text().splitlines()}
    unseen = [n for n in range(200) if not any(f"{name}-{n}" in seen for name in names)]
    return [[builtin_prompt(name, number) for name in names] for number in unseen[:rounds]]


def retime(folder, rounds, challenger=None):
    """Return the gain of the winner, or of another entry, and the ends of its 95% interval."""
    result = json.loads((folder / "result.json").read_text())
    request = json.loads((folder / "run.json").read_text())["request"]
    entries, logs = {"baseline": result["baseline"], "best": challenger or result["best"]}, []
    for index, prompts in enumerate(rounds):
        order = reversed(entries) if index % 2 else entries
        speeds = {
            side: launch(entries[side], prompts, request["tokens"], request["sampling"]) for side in order
        }
        pairs = zip(speeds["best"], speeds["baseline"], strict=True)
        logs.append(statistics.fmean(math.log(best / base) for best, base in pairs))
    mean = statistics.fmean(logs)
    half = student.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return [math.exp(log) for log in (mean, mean - half, mean + half)]


def main(folder, rounds):
    best = json.loads((folder / "result.json").read_text())["best"]
    print("reported {gain:.2f} ({gain_low:.2f} to {gain_high:.2f})".format(**best))
    print("retimed  {:.2f} ({:.2f} to {:.2f})".format(*retime(folder, unseen_prompts(folder, rounds))))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 6)
