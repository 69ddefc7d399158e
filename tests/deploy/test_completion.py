"""Completion as a user meets it: installed by --install-completion, then Tab in a real shell."""

import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.serving import needs, wait_for

pytestmark = pytest.mark.slow

pty = pytest.importorskip("pty")

TYPED = {
    "mtptune expo": "mtptune export",
    "mtptune export --form": "mtptune export --format",
    "mtptune export --format=sh --format sys": "mtptune export --format=sh --format systemd",
    "mtptune engines insta": "mtptune engines install",
    "mtptune flags mod": "mtptune flags model.gguf",
    "mtptune export ru": "mtptune export runs",
    "mtptune launch model.gguf --draft runs/sm": "mtptune launch model.gguf --draft runs/small one.gguf",
}


@pytest.fixture(params=[pytest.param(name, marks=needs(name)) for name in ("bash", "zsh", "fish")])
def shell(request, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which("mtptune", path=path):
        pytest.skip("the mtptune script is not installed")
    (tmp_path / "runs").mkdir()
    for name in ("model.gguf", "runs/small one.gguf"):
        (tmp_path / name).touch()
    # Without this folder, fish indexes every manual page in the background.
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)
    env = {"HOME": str(tmp_path), "PATH": path, "TERM": "dumb", "LANG": "C.UTF-8"}
    install = [request.param, "-c", "mtptune --install-completion; exit"]
    subprocess.run(install, env=env, check=True, capture_output=True)
    return request.param, {"env": env, "cwd": tmp_path}


def test_tab_completes_commands_options_choices_and_files(shell, tmp_path):
    name, place = shell
    record = tmp_path / "typed"
    record.touch()
    terminal, inner = pty.openpty()
    with subprocess.Popen([name, "-i"], preexec_fn=lambda: os.login_tty(inner), **place) as process:

        def lines():
            while select.select([terminal], [], [], 0)[0]:
                os.read(terminal, 65536)
            return record.read_text().splitlines()

        def complete(typed):
            """Ctrl-A and Ctrl-E put `echo` before the completed line, so that it is recorded and not run."""
            count = len(lines())
            os.write(terminal, f"{typed}\t\x01echo \x05 >> typed\n".encode())
            return wait_for(lambda: lines()[count:], 30)[0].rstrip("/")

        try:
            # zsh spends the first Tab of a session on loading typer's function.
            complete("mtptune zzz")
            assert {typed: complete(typed) for typed in TYPED} == TYPED
        finally:
            process.kill()
            os.close(terminal)
            os.close(inner)
