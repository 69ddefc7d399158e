from itertools import count

import pytest

from mtptune.flags.capabilities import of_dialect
from mtptune.flags.commands.command import Command
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.server.server import Server
from tests.conftest import cached
from tests.support.fake_server import write_fake_server


@pytest.fixture
def fake(tmp_path):
    """The command of a scripted server that does `actions`."""
    numbers = count()

    def make(*actions, args=(), **script):
        rules = [{"when": [], "do": action} for action in actions]
        path = write_fake_server(tmp_path / f"fake-{next(numbers)}", rules=rules, **script)
        return Command(str(path), ("-m", str(path), *args))

    return make


@pytest.fixture
def serve(tmp_path):
    return lambda command, **options: Server(command, of_dialect("ik"), tmp_path / "server.log", **options)


@pytest.fixture(scope="session")
def engine(server_path):
    return cached(lambda: inspect_engine(server_path))


@pytest.fixture
def real(engine, mtp_model, tmp_path):
    """A real server on the tiny model. A later flag wins over these."""

    def make(*args, prefix=(), env=None, **options):
        words = ("-m", mtp_model, "-t", "1", "-c", "1024", "-np", "1", *args)
        command = Command(str(engine.path), tuple(map(str, words)), tuple(prefix), env or {})
        return Server(command, engine.caps, tmp_path / "server.log", **options)

    return make


@pytest.fixture
def mtp_flags(engine):
    if engine.caps.family == "ik":
        return ("--spec-type", "mtp:n_max=3,p_min=0.0")
    return ("--spec-type", "draft-mtp", "--spec-draft-n-max", "3", "--spec-draft-p-min", "0")


@pytest.fixture
def ask():
    def send(server, text="Tell me a story.", max_tokens=32, **options):
        tokens = server.client.prompt_tokens([{"role": "user", "content": text}])
        return server.client.complete(tokens, max_tokens=max_tokens, sampling={"temperature": 0}, **options)

    return send


@pytest.fixture
def field_log(shared):
    return lambda name: (shared / "field" / "logs" / f"{name}.log").read_text(encoding="utf-8")
