"""A real scheduler and real worker processes. Each loopback address plays one host."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from mtptune.probe.machine import current_profile
from mtptune.probe.profile_files import save_profile
from tests.support.sweeps import wait_for

pytest.importorskip("distributed")


class Cluster:
    def __init__(self, folder, profile, stack):
        self.folder, self.profile, self.stack = folder, profile, stack
        self.workers = {}

    def start(self, protocol="tcp"):
        info = self.folder / "scheduler.json"
        place = ("--host", "127.0.0.1", "--port", 0, "--dashboard-address", "127.0.0.1:0", "--no-dashboard")
        self.scheduler = self._dask(
            "scheduler", "scheduler", *place, "--protocol", protocol, "--scheduler-file", info
        )
        self.address = wait_for(lambda: _address_in(info))
        return self

    def add(self, *hosts, bandwidth_share=1, nanny=False, **env):
        logs = []
        for host in hosts:
            home = self.folder / host
            memory = self.profile.memory
            memory = memory.model_copy(update={"read_gbs": memory.read_gbs * bandwidth_share})
            save_profile(self.profile.model_copy(update={"memory": memory}), home / "profile.yaml")
            place = ("--host", host, "--dashboard-address", "127.0.0.1:0", "--no-dashboard", "--nthreads", 1)
            name = f"{host}-{len(self.workers)}"
            args = (self.address, *place, "--nanny" if nanny else "--no-nanny", "--local-directory", home)
            self.workers[name] = self._dask(name, "worker", *args, MTPTUNE_HOME=home, **env)
            logs.append(self.folder / f"{name}.log")
        wait_for(lambda: all("Registered to" in log.read_text() for log in logs))

    def _dask(self, name, *args, **env):
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", *map(str, args)],
            env=os.environ | {key: str(value) for key, value in env.items()},
            cwd=self.folder,
            stdout=self.stack.enter_context((self.folder / f"{name}.log").open("w")),
            stderr=subprocess.STDOUT,
        )
        self.stack.callback(_end, process)
        return process


def _address_in(path):
    with suppress(OSError, ValueError):
        return json.loads(path.read_text())["address"]


def _end(process):
    if process.poll() is None:
        for one in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                one.kill()
    process.wait()


@pytest.fixture(scope="session")
def host_profile(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTPTUNE_HOME", str(tmp_path_factory.mktemp("home")))
        return current_profile()


@pytest.fixture
def unstarted(tmp_path, host_profile):
    if sys.platform != "linux":
        pytest.skip("only Linux answers on every loopback address")
    (tmp_path / "cluster").mkdir()
    with ExitStack() as stack:
        yield Cluster(tmp_path / "cluster", host_profile, stack)


@pytest.fixture
def cluster(unstarted):
    return unstarted.start()
