"""Starting a program that serves, and talking to it as a client would."""

import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import pytest


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@contextmanager
def running(argv, **options):
    with subprocess.Popen([str(word) for word in argv], stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def await_health(process, url):
    def healthy():
        assert process.poll() is None
        with suppress(httpx2.HTTPError):
            return httpx2.get(f"{url}/health", trust_env=False).status_code == 200
        return False

    wait_for(healthy)


def chat(url, model="any", **options):
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
    reply = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=90, trust_env=False, **options)
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["message"]["content"]
    return reply.json()
