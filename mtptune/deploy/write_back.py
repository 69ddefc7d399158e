"""Putting winners into the file that starts their servers. Every edit is proved by reading it again."""

import difflib
import os
import shutil
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mtptune.check.review import review
from mtptune.check.setups.entry import Entry, Setups
from mtptune.check.setups.files import family_of, only, read_setups, setup_text
from mtptune.check.setups.variables import as_started
from mtptune.core.errors import InputError, MtptuneError
from mtptune.core.files import write_atomic, writing
from mtptune.core.findings import Finding
from mtptune.core.text import encode_like
from mtptune.deploy.edits import Uses, differing, edited, uses_of
from mtptune.deploy.winner import Winner, read_winner
from mtptune.flags.commands.argv import Flags, joined, split_flags
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.roles import is_about_speed
from mtptune.flags.setup import Setup
from mtptune.flags.tables.catalogue import flags_of, role_of
from mtptune.flags.tables.settings import CHANGES_OUTPUT, TABLE
from mtptune.launch.trust import RUN_FOLDER
from mtptune.sweep.runs.entries import read_entries
from mtptune.sweep.runs.folder import load_run

_ATTEMPTS = 4  # each copies one more level of shared text into the entry
_SEARCHED = frozenset(flag for name in TABLE.keys() - CHANGES_OUTPUT - {"extra"} for flag in flags_of(name))


@dataclass(frozen=True)
class Rewrite:
    path: Path
    original: bytes
    before: str
    after: str
    changed: list[str]  # the entries' names
    findings: list[Finding]

    @property
    def diff(self) -> str:
        old, new = self.before.splitlines(), self.after.splitlines()
        return "\n".join(difflib.unified_diff(old, new, str(self.path), f"{self.path} (tuned)", lineterm=""))

    def save(self) -> Path:
        """Returns the backup. A link stays a link, and the file keeps its permissions."""
        real = Path(os.path.realpath(self.path))
        stamp = time.strftime("%Y%m%d-%H%M%S")
        backup = real.with_name(f"{real.name}.{stamp}.bak")
        backup = real.with_name(f"{real.name}.{stamp}-{time.time_ns()}.bak") if backup.exists() else backup
        with writing(real):
            if real.read_bytes() != self.original:
                raise MtptuneError(f"{self.path} has changed since it was read.", "Repeat the command.")
            write_atomic(backup, self.original, mode=stat.S_IMODE(real.stat().st_mode))
            # In place, since a container that mounts the file would not see a new one.
            real.write_bytes(encode_like(self.original, self.after))
        return backup


def rewrite(
    folder: Path, path: Path, *, names: list[str], workload: str | None = None, force: bool = False
) -> Rewrite:
    before = text = setup_text(path)
    original = path.read_bytes()
    if encode_like(original, before) != original:
        raise InputError(
            f"{path} mixes line ends or encodings, so it cannot be written back as it is.",
            "Save it again from an editor, and repeat the command.",
        )
    winners, findings = _winners(folder, read_setups(text, path), names, workload)
    changed = []
    for name, winner in winners.items():
        if winner.entry.verdict == "baseline":
            findings.append(Finding("entry-unchanged", "note", f"{name} stays as it is. {winner.summary}"))
            continue
        try:
            new, notes = _with_winner(text, path, name, winner)
        except InputError as error:
            if len(winners) == 1:
                raise
            new, notes = text, [Finding("entry-not-written", "error", error.cause, error.fix)]
        findings += notes
        changed += [name] * (new != text)
        text = new
    return Rewrite(path, original, before, text, changed, findings)


def _winners(
    folder: Path, setups: Setups, names: list[str], workload: str | None
) -> tuple[dict[str, Winner], list[Finding]]:
    chosen = {entry.name: entry for entry in only(setups, names).entries}
    if (runs := read_entries(folder)) is None:
        winner = read_winner(load_run(folder), workload)
        fitting = [name for name, entry in chosen.items() if names or _serves(entry, winner)]
        if not fitting or (len(fitting) > 1 and not names):
            cause = f"{len(fitting) or 'None'} of the file's entries serve the run's model."
            raise InputError(cause, f"Name one with --entry: {', '.join(fitting or chosen)}.")
        return dict.fromkeys(fitting, winner), []
    winners, findings = {}, []
    for name, run in runs.items():
        try:
            if name in chosen:
                winners[name] = read_winner(load_run(run), workload)
            elif not names:
                raise InputError("The file has no such entry now.", "Use --into with that run's own folder.")
        except InputError as error:
            findings.append(Finding("entry-not-written", "warning", f"{name}: {error.cause}", error.fix))
    return winners, findings


def _serves(entry: Entry, winner: Winner) -> bool:
    flags = Flags(split_flags(as_started(entry.pasted, None)[0].args, winner.caps))
    return "-hf" in flags or Path(flags.value("-m") or "").name == Path(winner.flags.value("-m") or "").name


def _with_winner(text: str, path: Path, name: str, winner: Winner) -> tuple[str, list[Finding]]:
    def read(candidate: str) -> tuple[Entry, Uses, Mapping[str, Command]]:
        entries = {entry.name: entry for entry in read_setups(candidate, path).entries}
        commands = {n: as_started(e.pasted, winner.caps.family)[0] for n, e in entries.items()}
        if name not in entries:
            raise InputError(f"The winner cannot be written into {name}.", "Copy it from `mtptune export`.")
        return entries[name], uses_of(split_flags(commands.pop(name).args, winner.caps)), commands

    first, present, others = read(text)
    if (family := family_of(read_setups(text, path), first)) not in (None, winner.caps.family):
        raise InputError(
            f"{name} is written for {family}, and its winner was measured on {winner.caps.family}.",
            "Change its program first, or sweep it with its own engine.",
        )
    wanted, prefix = (
        _wanted(first, present, winner),
        () if first.pasted.command.prefix or first.pasted.container else winner.command.prefix,
    )
    entry = first
    for _ in range(_ATTEMPTS):
        new = edited(text, entry.layout, present, _as_seen_by(entry, wanted), prefix)
        after, now, rest = read(new)
        stuck = _not_harmless(differing(wanted, now), now, wanted, winner)
        if not stuck and rest == others:
            return new, _caveats(after, differing(now, present), winner)
        if not entry.layout.unshared:
            break
        text = entry.layout.unshared(stuck)
        entry, present, _ = read(text)
    raise InputError(
        f"{name} was not written: {', '.join(stuck) or 'its command'} cannot be changed in that entry alone.",
        "Move it out of shared text or a variable into the entry, or copy the command from `mtptune export`.",
    )


def _wanted(entry: Entry, present: Uses, winner: Winner) -> Uses:
    """What a sweep does not decide stays as the user wrote it."""

    def is_decided(flag: str) -> bool:
        return (flag in _SEARCHED or bool(is_about_speed(flag))) and flag not in ("--rpc", "--device")

    theirs = uses_of(filter(RUN_FOLDER.keeps_flag, winner.flags.groups))
    for flag in ("--model", *(["--model-draft"] if "--hf-repo-draft" in present else [])):
        theirs.pop(flag, None)
    kept = {flag: uses for flag, uses in present.items() if not is_decided(flag)}
    is_tuning = {
        flag for flag in theirs if is_decided(flag) or flag not in kept or role_of(flag) == "context"
    }
    return kept | {
        flag: uses for flag, uses in theirs.items() if flag in is_tuning or flag in flags_of("ctx")
    }


def _as_seen_by(entry: Entry, wanted: Uses) -> Uses:
    """A new drafter's path has to be the container's."""
    container, drafts = entry.pasted.container, wanted.get("--model-draft")
    if not container or not drafts:
        return wanted
    flag, file = drafts[0]
    if not (inside := container.inside(file)):
        raise InputError(f"The container of {entry.name} cannot see {file}.", "Put it in one of its volumes.")
    return {**wanted, "--model-draft": [(flag, inside)]}


def _not_harmless(flags: list[str], now: Uses, wanted: Uses, winner: Winner) -> list[str]:
    """A shared flag that the winner lacks may stay, if it changes nothing."""
    command = replace(winner.command, args=joined(use for uses in now.values() for use in uses))
    setup = Setup(winner.caps, machine=winner.header.profile if winner.header else None)
    idle = uses_of(one.words for one in review(command, setup).flags if one.verdict in ("inert", "default"))
    return [flag for flag in flags if flag in wanted or flag not in idle]


def _caveats(entry: Entry, changed: list[str], winner: Winner) -> list[Finding]:
    name, command, measured = entry.name, entry.pasted.command, winner.command
    findings = [Finding("entry-written", "note", f"{name}: {winner.summary}"), *winner.lasting]
    outside = [f"{key}={value}" for key, value in winner.entry.env.items() if command.env.get(key) != value]
    if (outside or command.prefix != measured.prefix) and not entry.pasted.container:
        message = f"{name} was measured under `{' '.join([*outside, *measured.prefix]) or 'no numactl'}`."
        findings.append(
            Finding("export-lacks-prefix", "warning", message, "Write that into the file yourself.")
        )
    if entry.pasted.container or shutil.which(command.program) not in (None, measured.program):
        runs = entry.pasted.container.image if entry.pasted.container else command.program
        if os.path.realpath(shutil.which(runs) or runs) != os.path.realpath(measured.program):
            message = f"{name} runs {runs}, and was measured on {measured.program}."
            findings.append(Finding("measured-elsewhere", "warning", message, "See that it still starts."))
    if (
        winner.header
        and winner.header.kind in ("search", "grid")
        and not winner.header.request.get("baseline")
    ):
        message = f"That gain is over the engine's defaults. The present command of {name} was not timed."
        findings.append(
            Finding("entry-not-timed", "warning", message, "`mtptune sweep --from FILE` times it.")
        )
    if "--ctx-size" in changed:
        message = f"The context of {name} becomes {winner.flags.value('-c')}, at which it was measured."
        findings.append(Finding("context-changed", "warning", message, "Sweep with --set ctx=N for another."))
    if "--mlock" in changed and "--mlock" in winner.flags and not entry.pasted.raises_memlock:
        message = f"{name} now locks the model in memory, which needs a raised limit."
        findings.append(Finding("export-lacks-memlock", "warning", message, "Set LimitMEMLOCK or ulimit -l."))
    return findings
