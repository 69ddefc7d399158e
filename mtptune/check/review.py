"""A verdict and a reason for each flag of a command, and the command corrected for a build."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mtptune.check.verdicts import consequences, devices, drafting, rules, spelling
from mtptune.check.verdicts.case import Case, Item, Verdict
from mtptune.check.verdicts.file_name import read_name
from mtptune.core.findings import Finding, merge_findings
from mtptune.flags.capabilities import Capabilities, of_dialect
from mtptune.flags.commands.argv import Flags, Words, joined, split_flags
from mtptune.flags.commands.command import Command
from mtptune.flags.tables.catalogue import canonical, looks_like_flag, meanings, plain
from mtptune.flags.tables.settings import Settings
from mtptune.model.info import ModelInfo
from mtptune.probe.profile import Profile


class FlagReview(NamedTuple):
    flag: str  # as typed, with its value
    words: Words
    verdict: Verdict
    why: str


@dataclass(frozen=True)
class Review:
    dialect: str
    flags: list[FlagReview]
    command: Command  # translated and corrected
    findings: tuple[Finding, ...]
    asked: Command  # translated only: what the user asked for, in words that the build accepts
    settings: Settings  # of `asked`

    def to_json(self) -> dict[str, Any]:
        return {
            "engine": self.dialect,
            "argv": self.command.argv,
            "env": dict(self.command.env),
            "flags": [flag._asdict() | {"words": list(flag.words)} for flag in self.flags],
            "findings": [finding.to_json() for finding in self.findings],
        }


def review(
    command: Command,
    caps: Capabilities,
    *,
    model: ModelInfo | None = None,
    draft: ModelInfo | None = None,
    profile: Profile | None = None,
    program: str | None = None,
    unresolved: frozenset[str] = frozenset(),
    elsewhere: bool = False,
) -> Review:
    """Review `command`, which may be written for any dialect, for the build `caps`.

    `program` goes in the corrected command. `unresolved` holds the words whose value is not known.
    With `elsewhere` the command may be meant for another machine: `profile` still decides the verdicts,
    but nothing is corrected to suit it.
    """
    items = [Item(words, [words]) for words in split_flags(command.args, caps)]
    hints = read_name(Flags(item.typed for item in items).value("-m"))
    case = Case(command, caps, items, hints, model, draft, profile, unresolved, elsewhere)

    spelling.tidy_words(case)
    stages = drafting.translate_speculation(case)
    drafting.translate_drafter(case, stages)
    spelling.translate_load_mode(case)
    spelling.translate_flags(case)
    refused = [item for item in items if item.verdict in ("renamed", "rejected")]

    rules.judge_repeats(case)
    rules.judge_other_programs(case)
    drafting.judge_speculation(case, stages)
    devices.judge_devices(case)
    rules.judge_settings(case)
    rules.judge_attention(case)
    rules.judge_host(case)
    found = consequences.judge_hazards(case)
    consequences.judge_unread_model(case)
    rules.judge_the_rest(case)
    rules.advise(case)

    refused += [item for item in items if item.verdict == "rejected" and item not in refused]
    server = replace(command, program=program or _server_for(case))
    return Review(
        dialect=caps.dialect,
        flags=[
            FlagReview(_as_typed(i), i.typed, i.verdict or "unknown", _reason(i)) for i in items if i.typed
        ],
        command=replace(server, args=joined(group for item in items for group in item.corrected)),
        findings=merge_findings(_summary(refused, case), found, case.findings),
        asked=replace(server, args=joined(_asked(case))),
        settings=case.settings,
    )


def guess_family(command: Command) -> str | None:
    """The engine that a command was written for, if its flags or its path tell."""
    votes = {"ik": int("ik_llama" in command.program.lower().replace("-", "_")), "mainline": 0}
    for word, *values in split_flags(command.args, of_dialect("ik")):
        found = [flag for flag in meanings(word) if flag.role != "terminal"]
        families = {name.partition("-")[0] for flag in found for name in flag.spellings[plain(word)]}
        if canonical(word) in ("--fused-moe", "--offload-only-active-experts", "--warmup-batch"):
            families = {"ik"}
        elif canonical(word) in ("--draft-max", "--draft-min"):
            families = set()  # mainline had them too
        elif canonical(word) == "--spec-type" and re.search(r"^draft-|:", "".join(values)):
            families = {"ik" if ":" in values[0] else "mainline"}
        if len(families) == 1:
            votes[families.pop()] += 1
    return None if votes["ik"] == votes["mainline"] else max(votes, key=votes.__getitem__)


def _server_for(case: Case) -> str:
    """The server beside the command's own program, unless that is the other engine's."""
    if guess_family(case.command) not in (None, case.caps.family):
        return "llama-server"
    if not case.other_program:
        return case.command.program
    return re.sub(r"[^/\\]*?(\.exe)?$", r"llama-server\1", case.command.program, count=1)


def _asked(case: Case) -> list[Words]:
    unused = any(finding.id == "drafter-unused" for finding in case.findings)
    kept = (item for item in case.items if item.typed or not unused)
    return [
        group for item in kept if item.verdict != "rejected" or item.correction is None for group in item.now
    ]


def _as_typed(item: Item) -> str:
    return " ".join(item.typed)


def _reason(item: Item) -> str:
    return f"{item.why.rstrip('.')}." if item.why else "mtptune has no rule for it."


def _summary(refused: list[Item], case: Case) -> list[Finding]:
    findings = []
    if refused:
        names = ", ".join(
            dict.fromkeys(i.typed[0] if looks_like_flag(i.typed[0]) else repr(i.typed[0]) for i in refused)
        )
        message = (
            f"As written, the command does not start on this {case.caps.dialect} build, because of {names}."
        )
        findings.append(Finding("flags-rejected", "error", message, "Use the corrected command."))
    if name := case.other_program:
        message = f"The command is for {name}. It is reviewed, and corrected, for llama-server."
        findings.append(Finding("other-program", "note", message))
    return findings
