"""A loopback server that answers as the Hugging Face Hub's documentation says."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "0123"
HASHED_BYTES = 1 << 28  # larger files are sparse, and are never downloaded


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}  # by name: each file's path here, by its name there
        self.gated, self.is_limited, self.takes_ranges = set(), False, True
        self.stops_at = None  # the offset beyond which no byte of a file is sent
        self.sent_bytes, self.ranges = 0, []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _listed(name, path):
    size = path.stat().st_size
    digest = hashlib.sha256(path.read_bytes() if size < HASHED_BYTES else name.encode()).hexdigest()
    return {
        "rfilename": name,
        "size": size,
        "blobId": "0" * 40,
        "lfs": {"sha256": digest, "size": size, "pointerSize": 134},
    }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body, headers=(), length=None):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": length or len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.sent_bytes += len(body)
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)", url.path)
        file = re.fullmatch(rf"/([^/]+/[^/]+)/resolve/{COMMIT}/(.+)", unquote(url.path))
        if hub.is_limited:
            self._send(429, b"{}", {"Retry-After": 42})
        elif url.path == "/api/models":
            words = parse_qs(url.query)["search"][0].lower()
            self._send(200, json.dumps([{"id": r} for r in hub.repos if words in r.lower()]).encode())
        elif info and info[1] in hub.repos:
            siblings = [_listed(*pair) for pair in hub.repos[info[1]].items()]
            self._send(200, json.dumps({"id": info[1], "sha": COMMIT, "siblings": siblings}).encode())
        elif file and file[1] in hub.gated and "Authorization" not in self.headers:
            self._send(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif file:
            self._send_file(hub.repos[file[1]][file[2]])
        else:
            self._send(401, b"{}", {"X-Error-Code": "RepoNotFound"})

    def _send_file(self, path):
        hub, size = self.server, path.stat().st_size
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        hub.ranges.append((start, last))
        start, last = (start, min(last, size - 1)) if hub.takes_ranges else (0, size - 1)
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(max(0, min(last + 1, hub.stops_at or size) - start))
        headers = {"Content-Range": f"bytes {start}-{last}/{size}"}
        self._send(206 if hub.takes_ranges else 200, body, headers, last + 1 - start)
