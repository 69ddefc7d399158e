import os
import subprocess
import sys

from tests.support.gguf_files import write_model


def test_a_terminal_that_shows_only_ascii(tmp_path):
    model = write_model(tmp_path / "café.gguf")
    command = [sys.executable, "-m", "mtptune", "flags", model, "--engine", "ik", "--profile", "epyc-7543"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr
    assert b"caf\\xe9.gguf" in done.stdout
