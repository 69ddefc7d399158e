"""A loopback server that lists and serves release archives as GitHub does."""

import hashlib
import io
import json
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ReleaseHost(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.releases, self.files, self.fetched = {}, {}, []
        self.status = 200
        self.goes_on = threading.Event()  # cleared, it stalls in the middle of each answer
        self.goes_on.set()

    def publish(self, tag, files):
        """`files` are by name. Returns their entries in the list, which a test may spoil."""
        self.files |= files
        self.releases[tag] = [
            {
                "name": name,
                "size": len(data),
                "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
                "browser_download_url": f"{self.url}/download/{name}",
            }
            for name, data in files.items()
        ]
        return self.releases[tag]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        host, name = self.server, self.path.rpartition("/")[2]
        listed = {tag: {"tag_name": tag, "assets": assets} for tag, assets in host.releases.items()}
        if self.path.startswith("/download/"):
            self._send(302, b"", Location=f"/storage/{name}")
        elif self.path.startswith("/storage/"):
            host.fetched.append(name)
            self._send(200, host.files[name], stalls=True)
        elif self.path.startswith("/releases/tags/"):
            self._send(200 if name in listed else 404, json.dumps(listed.get(name, {})).encode())
        else:
            self._send(host.status, json.dumps(list(listed.values())[::-1]).encode())

    def _send(self, status, body, *, stalls=False, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        if not stalls or self.server.goes_on.wait(60):
            self.wfile.write(body[len(body) // 2 :])


@contextmanager
def running_release_host():
    with ReleaseHost() as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.goes_on.set()
            host.shutdown()


def tar_of(members):
    """By name: the path of a file to take, or a TarInfo to add as it is."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", compresslevel=0) as tar:
        for name, source in members.items():
            if isinstance(source, tarfile.TarInfo):
                source.name = name
                tar.addfile(source)
            else:
                tar.add(source, name, recursive=False)
    return data.getvalue()


def link_to(target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo()
    member.type, member.linkname = kind, target
    return member
