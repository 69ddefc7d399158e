from contextlib import contextmanager

import pytest

from mtptune.flags.commands.command import Command
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.server.server import Server


@pytest.fixture
def engine(server_path):
    return inspect_engine(server_path)


@pytest.fixture
def serve(engine, tmp_path):
    @contextmanager
    def start(model, *flags):
        args = ("-m", str(model), "-t", "1", "-c", "2048", "-np", "1", "--jinja", *flags)
        with Server(Command(str(engine.path), args), engine.caps, tmp_path / "server.log") as server:
            yield server

    return start


@pytest.fixture
def ask():
    def greedy(server, prompt, max_tokens):
        tokens = server.client.prompt_tokens([{"role": "user", "content": prompt}])
        return server.client.complete(tokens, max_tokens=max_tokens, sampling={"temperature": 0})

    return greedy
