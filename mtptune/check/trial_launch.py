"""Launching a reviewed command once, to see which of its flags take effect."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtptune.core.findings import Finding, merge_findings
from mtptune.core.text import read_text
from mtptune.flags.capabilities import Capabilities
from mtptune.flags.commands.argv import joined, split_flags
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.wrappers import only_pins, program_name, split_prefix
from mtptune.flags.tables.catalogue import canonical, role_of
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.engine import Engine
from mtptune.launch.logs.diagnose import log_findings
from mtptune.launch.logs.effects import Effect, effect_findings, effects
from mtptune.launch.logs.facts import read_log
from mtptune.launch.logs.failure import Failure, ServerError
from mtptune.launch.server.server import Server

# Copying a text gives every kind of drafter, n-grams included, something to draft.
_PASSAGE = (
    "The ferry leaves the north pier at seven and reaches the island an hour later. It carries post, bread"
    " and a few bicycles. In winter the crossing is often cancelled, so the shop keeps two weeks of flour in"
    " its cellar, and the teacher stays over from Monday to Friday."
)
_PROMPT = f"{_PASSAGE}\n\nRepeat the paragraph above, word for word."
_REPLY_TOKENS = 48

# Pasted text may be a stranger's. These only tune; others, such as LD_PRELOAD, would load code.
_TUNING_VARIABLES = re.compile(
    r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|HSA_OVERRIDE_GFX_VERSION|GOMP_CPU_AFFINITY"
    r"|OMP_(NUM_THREADS|PLACES|PROC_BIND|WAIT_POLICY)|GGML_(CUDA|VK|OP|CPU)_(?!.*(PATH|FILE|DIR))\w+"
)
# Flags with these roles write files, offer tools, open the server up or download.
_ROLES_LEFT_OUT = ("server", "logging", "address", "terminal", "download")


@dataclass(frozen=True)
class Evidence:
    """What one launch, or its saved log, showed."""

    facts: dict[str, Any]
    effects: list[Effect]
    findings: list[Finding]
    failure: Failure | None = None
    reply: dict[str, int] = field(default_factory=dict)  # tokens, drafted, accepted
    log_path: Path | None = None


def read_evidence(log_path: Path, settings: Settings) -> Evidence:
    facts = read_log(read_text(log_path, "log"))
    seen = effects(settings, facts)
    return Evidence(facts, seen, _findings(facts, seen), log_path=log_path)


def _findings(facts: dict[str, Any], seen: list[Effect]) -> list[Finding]:
    return list(merge_findings(log_findings(facts), effect_findings(seen)))


def confined(command: Command, engine: Engine) -> tuple[Command, list[str]]:
    """The command on a known engine with nothing but its tuning, and the names of what was left out."""
    env = {name: value for name, value in command.env.items() if _TUNING_VARIABLES.fullmatch(name)}
    wrappers = split_prefix(command.prefix)
    groups = split_flags(command.args, engine.caps)
    kept = [group for group in groups if _only_tunes(group[0], engine.caps)]
    left_out = [
        *(name for name in command.env if name not in env),
        *(words[0] for words in wrappers if not only_pins(words)),
        *(group[0] for group in groups if group not in kept),
    ]
    # By name, so that PATH finds the system's own numactl and not a file that the text points to.
    prefix = joined((program_name(words[0]), *words[1:]) for words in wrappers if only_pins(words))
    return Command(str(engine.path), joined(kept), prefix, env), left_out


def _only_tunes(flag: str, caps: Capabilities) -> bool:
    return role_of(flag, caps.dialect) not in _ROLES_LEFT_OUT and canonical(flag) != "--hf-repo-draft"


def try_command(command: Command, settings: Settings, engine: Engine, log_path: Path) -> Evidence:
    """Start `engine` with the command's flags, ask for one short reply and stop it."""
    command, left_out = confined(command, engine)
    server = Server(command, engine.caps, log_path)
    failure, reply, seen = None, {}, None
    try:
        with server:
            try:
                reply = _ask(server)
                seen = server.effects(settings)
            except ServerError as error:
                failure = server.explain(error)
    except ServerError as error:
        failure = error.failure
    facts = server.facts()
    seen = effects(settings, facts) if seen is None else seen
    findings = _findings(facts, seen)
    if failure:
        facts |= {"outcome": "failed", "failure": facts.get("failure") or failure.code or failure.kind}
        first = Finding((failure.code or failure.kind).replace("_", "-"), "error", failure.cause, failure.fix)
        findings = [first, *(finding for finding in findings if finding.severity != "error")]
    if left_out:
        names = ", ".join(dict.fromkeys(left_out))
        message = f"The trial launch left out {names}: it passes only what tunes the engine."
        findings.append(Finding("left-out-of-trial", "note", message))
    return Evidence(facts, seen, findings, failure, reply, log_path)


def _ask(server: Server) -> dict[str, int]:
    tokens = server.client.prompt_tokens([{"role": "user", "content": _PROMPT}])
    room = server.client.context_size() or len(tokens) + 2 * _REPLY_TOKENS
    length = max(1, min(_REPLY_TOKENS, room // 4))
    tokens = tokens[-max(1, room - 2 * length) :]
    answer = server.client.complete(
        tokens, max_tokens=length, sampling={"temperature": 0, "ignore_eos": True}, stall_s=600
    )
    server.draft_ms()  # waits for the log to catch up with the reply
    return {"tokens": answer.tokens, "drafted": answer.drafted, "accepted": answer.accepted}
