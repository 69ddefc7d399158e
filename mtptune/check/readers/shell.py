"""Commands as people paste them from a terminal, a script or a blog. Nothing here runs anything."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mtptune.check.readers.lexer import ESCAPES, Lexer, Word
from mtptune.core.errors import InputError, suggest
from mtptune.core.findings import Finding
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.wrappers import PINNING, program_name, wrapper_length
from mtptune.flags.tables.catalogue import canonical, looks_like_flag, meanings

_MAX_WORDS = 1000  # many times the longest command in any report
_PROMPTS = {
    "posix": r"(\(\S+\) )?(\[[^\]\n]*\]|[\w.-]+@[\w.-]+[: ][^$#%\n]*|~\S*)?[$%\u276f\u279c] "
    r"|\S+@\S+# |\[\S+@[^\]\n]*\]# |ExecStart=",
    "cmd": r"[A-Za-z]:\\[^>\n\"]*?(?<![ \d])> ?|More\? ",
    "powershell": r"PS( [^>\n]*)?> ?|>> ",
}
_ENGINE = re.compile(r"(ik[-_])?llama[-_][\w.-]+|llamafile|main|server")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_REPAIRS = {
    "continuation": Finding(
        "broken-continuation",
        "warning",
        "A line continuation is missing or has a space after it, so a shell would end the command early.",
        "The lines were read as one command.",
    ),
    "typography": Finding(
        "typographic-characters",
        "warning",
        "The text has curly quotes, long dashes or no-break spaces, which a shell takes literally.",
        "They were read as the plain characters.",
    ),
}


@dataclass(frozen=True)
class Pasted:
    command: Command
    findings: tuple[Finding, ...] = ()
    unresolved: frozenset[str] = frozenset()  # words that depend on a variable or on another program's output
    raises_memlock: bool = False  # the script runs `ulimit -l unlimited` first


def parse_command(text: str, shell: str = "posix") -> Command:
    """A command that is ready to launch. Raises InputError if a part of it cannot be known."""
    pasted = read_pasted(text, shell, os.environ)
    if pasted.unresolved:
        raise InputError(
            f"The value of {min(pasted.unresolved)} is not known, and mtptune never runs a shell.",
            "Write the value into the command.",
        )
    return pasted.command


def guess_shell(text: str) -> str:
    if re.search(r" `[ \t]*\r?$|^\s*PS( .*)?>|\$env:|^\s*(& ['\"]|\.\\)", text, re.MULTILINE | re.IGNORECASE):
        return "cmd" if re.search(r"\^[ \t]*\r?$", text, re.MULTILINE) else "powershell"
    windows = r" \^[ \t]*\r?$|\b[A-Za-z]:\\\w|\w\\[\w-]+\.(exe|gguf)\b|^@echo off|%[A-Za-z_]\w+%"
    continued = re.search(r" \\\r?$", text, re.MULTILINE)
    return "cmd" if re.search(windows, text, re.MULTILINE) and not continued else "posix"


def read_pasted(text: str, shell: str = "posix", environ: Mapping[str, str] | None = None) -> Pasted:
    """The engine command in `text`, which may be a whole script. `environ` gives variables their values."""
    if shell not in ESCAPES:
        raise InputError(f"There is no shell '{shell}'.", suggest(shell, ESCAPES))
    if "\0" in text:
        raise InputError("The command is not text.", "Give the command as it would be typed.")
    variables = {name if shell == "posix" else name.upper(): value for name, value in (environ or {}).items()}
    plain, typographic = _undo_typography(text)
    lexer = Lexer(_strip_page(plain, shell), shell, variables)
    if typographic:
        lexer.repairs.add("typography")
    script = _Script(lexer)
    while not lexer.done:
        script.read(lexer.statement())
    if not script.commands:
        raise InputError(
            "There is no llama.cpp command in the text.",
            "Give one such as 'llama-server -m model.gguf', in quotes or with --file.",
        )
    best = max(rank for rank, _ in script.commands)
    *others, chosen = (pasted for rank, pasted in script.commands if rank == best)
    findings = [*chosen.findings, *(_REPAIRS[name] for name in sorted(lexer.repairs))]
    if others:
        message = f"The text holds {len(others) + 1} commands; the last one was read."
        findings.append(Finding("several-commands", "note", message))
    return Pasted(chosen.command, tuple(findings), chosen.unresolved, chosen.raises_memlock)


def _undo_typography(text: str) -> tuple[str, bool]:
    def flag(match: re.Match[str]) -> str:
        return (
            f"-{match[1]}"
            if meanings(f"-{match[1]}")
            else f"--{match[1]}"
            if meanings(f"--{match[1]}")
            else match[0]
        )

    text = re.sub(r"\r\n?", "\n", text).lstrip("\ufeff")
    plain = re.sub("[\u200b\u2060\ufeff]", "", text)
    plain = re.sub(r"(?<!\S)(?:[\u2010-\u2015\u2212]{1,2}-?|-[\u2010-\u2015])([A-Za-z][\w-]*)", flag, plain)
    plain = re.sub(r"(?<!\S)[\u2013\u2212](?=\d)", "-", plain)
    return plain, plain != text or re.search("[\u00a0\u202f]-", text) is not None


def _strip_page(text: str, shell: str) -> str:
    """Without code fences and prompts."""
    if fenced := re.findall(r"^[ \t]*```[^\n`]*\n(.*?)^[ \t]*```", text, re.MULTILINE | re.DOTALL):
        text = "".join(fenced)
    text = text.strip()
    if inline := re.fullmatch(r"`+([^`]+)`+", text):
        text = inline[1]
    if re.match(r"# \S*llama-\w+ -", text) and not re.search(r"^[^#\n]*llama-", text, re.MULTILINE):
        text = text[2:]  # root's prompt, not a comment
    text = re.sub(rf"(?m)^[ \t]*({_PROMPTS[shell]})", "", text)
    # A second-level prompt, or a quoted reply. Before anything but a flag, ">" may be a redirection.
    text = re.sub(r"(?m)^> " if text.startswith("> ") else r"(?m)^> +(?=-)", "", text)
    return re.sub(r"(?im)^[ \t]*(@?rem\b|::).*", "", text) if shell == "cmd" else text


@dataclass
class _Script:
    lexer: Lexer
    exported: dict[str, Word] = field(default_factory=dict)
    raises_memlock: bool = False
    commands: list[tuple[int, Pasted]] = field(default_factory=list)  # each with how sure we are of it

    def read(self, words: list[Word]) -> None:
        texts = [word.text for word in words]
        if not words or self._assigns(words):
            return
        if texts[0] == "ulimit":
            self.raises_memlock |= texts[-1] == "unlimited" and any("l" in text for text in texts[1:-1])
        else:
            self._read_command(words)

    def _assigns(self, words: list[Word]) -> bool:
        unresolved = any(word.unresolved for word in words[1:] or words)
        line = " ".join(word.text for word in words)
        if self.lexer.shell == "posix":
            exports = words[0].text == "export"
            found = [(_ASSIGNMENT.fullmatch(word.text), word) for word in words[exports:]]
            if not exports and not all(match for match, _ in found):
                return False
            for match, word in found:
                if match:
                    self._set(match[1], Word(match[2], unresolved=word.unresolved), exported=exports)
                elif word.text in self.lexer.variables:
                    self.exported[word.text] = Word(self.lexer.variables[word.text])
            return True
        if match := re.fullmatch(r"(?is)(@?set |\$env:|\$)(\w+) ?= ?(.*)", line):
            unresolved = unresolved and re.search(r"[$%]", match[3]) is not None
            self._set(match[2].upper(), Word(match[3], unresolved=unresolved), exported=match[1] != "$")
        return match is not None

    def _set(self, name: str, value: Word, *, exported: bool) -> None:
        self.lexer.variables.pop(name, None)
        if not value.unresolved:
            self.lexer.variables[name] = value.text
        if exported or name in self.exported:
            self.exported[name] = value

    def _read_command(self, words: list[Word]) -> None:
        env = dict(self.exported)
        prefix, dropped, words = _split_front(words, env)
        if not words:
            return
        if looks_like_flag(words[0].text):
            words = [Word("llama-server"), *words]
        if program_name(words[0].text) == "llama" and [word.text for word in words[1:2]] == ["serve"]:
            # The one program of llama.cpp 0.2.0 and later; the server beside it takes the same flags.
            words = [
                replace(words[0], text=re.sub(r"(?i)(\.exe)?$", r"-server\1", words[0].text, count=1)),
                *words[2:],
            ]
        program, *args = (word.text for word in words)
        has_model = any(canonical(arg) in ("--model", "--hf-repo") for arg in args if looks_like_flag(arg))
        rank = 2 * bool(_ENGINE.fullmatch(program_name(program))) + has_model
        if not rank or program_name(program) in ("cmake", "git", "pip", "llama-quantize"):
            return
        if len(args) > _MAX_WORDS:
            raise InputError(
                f"The command has over {_MAX_WORDS} words.", "Check that its lines end where they should."
            )
        findings = _quoting_findings(words)
        if dropped:
            message = f"{', '.join(dropped)} in front of the program is left out."
            findings.append(Finding("wrapper-left-out", "note", message, "Put it back if you need it."))
        command = Command(
            program, tuple(args), tuple(w.text for w in prefix), {n: w.text for n, w in env.items()}
        )
        unresolved = frozenset(word.text for word in (*prefix, *words, *env.values()) if word.unresolved)
        self.commands.append((rank, Pasted(command, tuple(findings), unresolved, self.raises_memlock)))


def _split_front(words: list[Word], env: dict[str, Word]) -> tuple[list[Word], list[str], list[Word]]:
    """The pinning prefix, the names of other wrappers, and the rest. Assignments go into `env`."""
    prefix: list[Word] = []
    dropped: list[str] = []
    while words:
        texts = [word.text for word in words]
        name, length = program_name(texts[0]), wrapper_length(texts)
        images = [i for i, text in enumerate(texts) if re.search(r"llama[.-]cpp:[\w.-]+$", text)]
        if assignment := _ASSIGNMENT.fullmatch(texts[0]):
            env[assignment[1]], length = Word(assignment[2], unresolved=words[0].unresolved), 1
        elif name in ("docker", "podman") and images:
            return prefix, [*dropped, name], [Word("llama-server"), *words[images[-1] + 1 :]]
        elif not length:
            break
        elif name in PINNING:
            prefix += words[:length]
        elif name not in ("env", "exec", "do", "then"):
            dropped.append(name)
        words = words[length:]
    return prefix, dropped, words


def _quoting_findings(words: list[Word]) -> list[Finding]:
    fix = "Put the value in quotes, as the corrected command does."
    findings = []
    for word in words:
        if cut := next((char for char in word.exposed if char in ";|()"), None):
            effect = "end the command there and lose the later flags" if cut in ";|" else "stop with an error"
            message = f"{word.text} is not quoted: at the first '{cut}' a shell would {effect}."
            findings.append(Finding("unquoted-separator", "error", message, fix))
    if globs := [word.text for word in words if word.exposed and not set(word.exposed) & set(";|()")]:
        message = f"A shell may expand the unquoted [ ] * or ? in {', '.join(globs)} as file names."
        findings.append(Finding("unquoted-pattern", "warning", message, fix))
    return findings
