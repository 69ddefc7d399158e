"""KL divergence by the build's own llama-perplexity."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from mtptune.core.errors import InputError, MtptuneError
from mtptune.core.files import create_private, write_private
from mtptune.core.text import MIB
from mtptune.core.units import size_text
from mtptune.flags.commands.command import Command
from mtptune.launch.logs.diagnose import cannot_start, diagnose
from mtptune.launch.process.child import Child
from mtptune.launch.server import address
from mtptune.sweep.quality.text import CHUNK_TOKENS, CHUNKS, too_short
from mtptune.sweep.runs.result import Loss

TOOL = "llama-perplexity"
SILENT_S = 1800  # a chunk of a model that is paged in from disk can take minutes; a guess
_FIGURE = r"\s*(-?\d+\.\d+)\s*\S{1,2}\s*(\d+\.\d+)"


def tool_beside(server: Path) -> Path | None:
    tools = (path.with_name(TOOL + server.suffix) for path in (server, server.resolve()))
    return next((tool for tool in tools if tool.is_file()), None)


def reference_bytes(n_vocab: int) -> int:
    return CHUNKS * (CHUNK_TOKENS // 2 - 1) * (2 * n_vocab + 10)


def check_room(folder: Path, n_vocab: int) -> None:
    existing = next(one for one in (folder.absolute(), *folder.absolute().parents) if one.exists())
    if (needed := reference_bytes(n_vocab)) > (free := shutil.disk_usage(existing).free):
        raise InputError(
            f"The reference for quality needs {size_text(needed / MIB)} of disk space for a while, "
            f"and {folder} has {size_text(free / MIB)} free.",
            "Free some space, or choose another disk with -o.",
        )


def read_loss(output: str) -> Loss | None:
    kld, same = (re.search(label + _FIGURE, output) for label in (r"Mean\s+KLD:", "Same top p:"))
    if not (kld and same):
        return None
    return Loss(
        kld=max(0, float(kld[1])),
        kld_error=float(kld[2]),
        same_top_token=float(same[1]) / 100,
        same_top_token_error=float(same[2]) / 100,
        measured_by=TOOL,
    )


@dataclass
class Perplexity:
    tool: Path
    scratch: Path
    text: str

    def record(self, reference: Command, log: Path) -> None:
        write_private(self.scratch / "text.txt", self.text)
        code, output = self._run(reference, log, "-f", "text.txt", "--no-escape", "--chunks", str(CHUNKS))
        if count := re.search(r"tokenizes to only (\d+) tokens", output):
            raise too_short(count[1])
        # llama.cpp logs from a thread, and may exit before its last lines are written.
        if code != 0 or not re.search(r"Final estimate|\[1\]\d", output):
            raise _failure(code, output, log)

    def compare(self, command: Command, log: Path) -> Loss:
        code, output = self._run(command, log, "--kl-divergence")
        if loss := read_loss(output):  # the exit code is 0 after some failures too
            return loss
        raise _failure(code, output, log)

    def _run(self, command: Command, log: Path, *more: str) -> tuple[int | None, str]:
        argv = [*command.prefix, str(self.tool), *command.args, "--kl-divergence-base", "logits", *more]
        output = create_private(log)
        try:
            with (
                output,
                Child(argv, address.environment(command.variables), output, cwd=self.scratch) as child,
            ):
                seen_bytes = 0
                while (code := child.wait(SILENT_S)) is None and log.stat().st_size > seen_bytes:
                    seen_bytes = log.stat().st_size
        except OSError as error:
            failure = cannot_start(argv[0], error)
            raise MtptuneError(failure.cause, failure.fix) from error
        return code, log.read_text(errors="replace", encoding="utf-8")


def _failure(code: int | None, output: str, log: Path) -> MtptuneError:
    failure = diagnose(output, code)
    return MtptuneError(failure.cause if failure else f"{TOOL} gave no result.", f"See {log}.")
