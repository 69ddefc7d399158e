"""The guides' commands, and the folder that they run in. For the tests, and for make_examples.py."""

import re
import shlex
import subprocess
from pathlib import Path

from mtptune.flags.commands.command import Command
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.server.server import Server
from tests.support.blank_models import HYBRID_MOE, write_blank

NAMES = (
    "choose-a-model",
    "one-gpu-large-moe",
    "cpu-server",
    "coding-agent",
    "slow-setup",
    "after-an-upgrade",
)
GUIDES = [Path(__file__).parent / "guides" / f"{name}.md" for name in NAMES]
STEP = re.compile(r"^```sh\n(?P<commands>[^`]*)```\n(?:\n```output\n(?P<output>.*?)^```\n)?", re.M | re.S)


def commands_of(step):
    return [shlex.split(line)[1:] for line in step["commands"].splitlines()]


def furnish(folder, server, model, small_model, quantizer):
    (folder / "model.gguf").symlink_to(model)
    write_blank(folder / "moe.gguf", **HYBRID_MOE)
    (quants := folder / "quants").mkdir()
    for quant in ("Q8_0", "Q4_0"):
        words = [quantizer, "--allow-requantize", small_model, quants / f"small-{quant}.gguf", quant]
        subprocess.run(words, check=True, capture_output=True)
    for guide in GUIDES:
        for text, name in re.findall(r"^```yaml\n(# (\S+)\n.*?)^```", guide.read_text(), re.M | re.S):
            (folder / name).write_text(text)
    _log_a_client_with_a_clock(server, model, folder / "server.log")


def _log_a_client_with_a_clock(program, model, log):
    command = Command(str(program), ("-m", str(model), "-c", "4096", "-np", "1"))
    with Server(command, inspect_engine(program).caps, log) as server:
        story = server.client.tokenize("The ferry leaves the north pier at seven. " * 200, add_special=False)
        for turn in range(5):
            clock = server.client.tokenize(f"{turn} minutes past nine.", add_special=False)
            body = {"prompt": clock + story[: 1100 + 60 * turn], "n_predict": 24, "ignore_eos": True}
            with server.client.open("/completion", body, 600) as response:
                response.read()
