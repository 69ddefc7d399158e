"""The time that `mtptune record` adds to the first token. Target: under 5 ms.

The server is a stand-in that answers at once, so the proxy's work cannot hide behind a prefill. Each pair
sends one body directly and through the proxy, in alternating order, on fresh connections.
"""

import argparse
import http.client
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

RESULTS = Path(__file__).parent / "results" / "record_delay.json"
TARGET_MS = 5
BODY_BYTES = {"small": 1_000, "400 KB": 400_000}
WARM_UP_PAIRS = 3
PAUSE_S = 0.02  # lets the proxy save one request before the next is timed, as the rest of an answer would
EVENT = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'


class Instant(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n")
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(EVENT), EVENT))


def body_of(size_bytes):
    message = {"role": "user", "content": 'def greet(name):\n    print("héllo", name)\n' * 19}
    messages = [message] * max(1, round(size_bytes / len(json.dumps(message))))
    return json.dumps({"messages": messages, "stream": True}).encode()


def first_token_ms(port, body):
    time.sleep(PAUSE_S)
    client = http.client.HTTPConnection("127.0.0.1", port)
    started = time.perf_counter()
    client.request("POST", "/v1/chat/completions", body)
    answer = client.getresponse()
    first = answer.read1()
    elapsed_ms = 1000 * (time.perf_counter() - started)
    if first + answer.read() != EVENT:
        sys.exit("The answer was changed on its way.")
    client.close()
    return elapsed_ms


def measure(ports, body, pairs):
    orders = (list(ports), list(ports)[::-1])
    rounds = range(WARM_UP_PAIRS + pairs)
    return [{way: first_token_ms(ports[way], body) for way in orders[n % 2]} for n in rounds][WARM_UP_PAIRS:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--output", type=Path, default=RESULTS)
    args = parser.parse_args()

    server = HTTPServer(("127.0.0.1", 0), Instant)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", "mtptune", "record", "--to", f"127.0.0.1:{server.server_port}"]
        argv += ["--port", "0", "-o", Path(folder) / "requests.jsonl", "--json"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as proxy:
            try:
                found = next(filter(None, (re.search(r"client at \S+:(\d+)", line) for line in proxy.stderr)))
                ports = {"direct_ms": server.server_port, "proxied_ms": int(found[1])}
                pairs = {name: measure(ports, body_of(size), args.pairs) for name, size in BODY_BYTES.items()}
            finally:
                proxy.terminate()
            saved = json.load(proxy.stdout)["saved"]
    if saved != len(BODY_BYTES) * (WARM_UP_PAIRS + args.pairs):
        sys.exit(f"Only {saved} requests were saved.")

    machine = {"platform": platform.platform(), "cpus": os.cpu_count(), "python": platform.python_version()}
    args.output.write_text(json.dumps({**machine, "pairs": pairs}) + "\n")
    print(
        f"{'body':<8}{'direct ms':>11}{'added ms, median':>18}{'95th percentile':>17}  under {TARGET_MS} ms"
    )
    for name, rows in pairs.items():
        added = [row["proxied_ms"] - row["direct_ms"] for row in rows]
        direct = statistics.median(row["direct_ms"] for row in rows)
        median, high = statistics.median(added), statistics.quantiles(added, n=20, method="inclusive")[-1]
        print(f"{name:<8}{direct:>11.2f}{median:>18.2f}{high:>17.2f}  {'yes' if high < TARGET_MS else 'NO'}")


if __name__ == "__main__":
    main()
