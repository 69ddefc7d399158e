"""The time and memory of `check --log` on a large log: python -m benchmarks.big_log [MEGABYTES]..."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.launch.test_slowdowns import ON_GPU, PREFIXES, START, request

NOISE = "srv  log_server_r: request: POST /v1/chat/completions 127.0.0.1 200\n" * 12
BLOCK = "".join(request(task, 100 * task, 90, drafts=(50, 90)) + NOISE for task in range(1000))


def journal(text):
    return "".join(PREFIXES["journal"](line) + "\n" for line in text.splitlines())


rows = []
for megabytes in sorted(map(int, sys.argv[1:] or (100, 1000))):
    with tempfile.NamedTemporaryFile("w") as log:
        block = journal(BLOCK)
        log.writelines(
            [journal(START.format("a") + ON_GPU.format(33)), *[block] * (megabytes * 10**6 // len(block))]
        )
        log.flush()
        start = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "mtptune", "check", "--log", log.name, "--json"],
            capture_output=True,
            check=True,
        )
    rows.append(
        {
            "megabytes": megabytes,
            "requests": json.loads(done.stdout)["usage"][0]["requests"],
            "seconds": round(time.monotonic() - start, 1),
            "peak_mib": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024,
        }
    )
    print(rows[-1])
(Path(__file__).parent / "results" / "big_log.json").write_text(json.dumps(rows, indent=1) + "\n")
