"""Peak memory and time to read a large recording. Target: 500 MB in under 300 MB.

python -m benchmarks.big_recording [--mb 500] [--shape sessions] [--save]
"""

import argparse
import json
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from mtptune.sweep.workloads.prompt_files.reading import read_prompts

RESULTS = Path(__file__).parent / "results" / "big_recording.json"
# Turns in a session, and whether the file is one array. The fewer the turns, the less can be shared.
SHAPES = {"sessions": (60, False), "short-sessions": (3, False), "array": (1, True)}
TURN_CHARS = 4000  # about a thousand tokens
TOOLS = [
    {"type": "function", "function": {"name": f"tool_{n}", "description": "Does one job. " * 20}}
    for n in range(8)
]


def requests(turns):
    chance = random.Random(0)
    while True:
        messages = [{"role": "system", "content": "You edit code. " * 200}]
        for _ in range(turns):
            messages.append({"role": "user", "content": f"→ {chance.randbytes(TURN_CHARS // 2).hex()}"})
            body = {"model": "m", "messages": messages, "tools": TOOLS}
            yield {"method": "POST", "url": "/v1/chat/completions", "time": 0, "body": body}
            messages.append({"role": "assistant", "content": chance.randbytes(200).hex()})


def write(path, size_bytes, turns, is_array):
    with path.open("wb") as file:
        file.write(b"[" * is_array)
        count = 0
        for request in requests(turns):
            count += 1
            file.write(json.dumps(request, ensure_ascii=False).encode())
            if file.tell() >= size_bytes:
                break
            file.write(b"," if is_array else b"\n")
        file.write(b"]" if is_array else b"\n")
    return count


def read(path):
    start, cpu_start = time.perf_counter(), time.process_time()
    found = read_prompts(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS, and KiB on Linux
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(time.process_time() - cpu_start, 1),
        "peak_mb": round(peak * (1 if sys.platform == "darwin" else 1024) / 1e6),
        "requests": found.count,
        "kept": len(found.prompts),
        "sessions": found.sessions,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=500)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    parser.add_argument("--save", action="store_true", help=f"add each result to {RESULTS.name}")
    args = parser.parse_args()
    for shape in args.shape or SHAPES:
        # A new process for each, since a peak never falls.
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            path = Path(folder) / "recording.jsonl"
            written = write(path, args.mb * 10**6, *SHAPES[shape])
            result = pool.submit(read, path).result()
        if result["requests"] != written:
            sys.exit(f"{written} requests were written, but {result['requests']} were read.")
        name = f"{shape}, {args.mb} MB"
        print(name, result)
        if args.save:
            saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            RESULTS.write_text(json.dumps(saved | {name: result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
