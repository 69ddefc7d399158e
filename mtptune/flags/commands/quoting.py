"""Writing a command so that a shell, systemd or llama-swap reads it back as the same words."""

import os
import re
import shlex
import sys
from collections.abc import Mapping

from mtptune.flags.commands.command import Command


def for_this_shell(command: Command) -> str:
    """For the user to paste at the prompt from which mtptune was started."""
    shell = shell_of(sys.platform, os.environ)
    if shell != "cmd":
        return write_command(command, shell)
    # Unlike a batch file, the prompt keeps a doubled %. It takes a caret, which works only outside quotes.
    settings = [f'set "{name}={value}" &&' for name, value in command.env.items()]
    words = ["^%".join(part and _for_cmd(part) for part in word.split("%")) or '""' for word in command.argv]
    return " ".join([*settings, *words])


def shell_of(platform: str, environ: Mapping[str, str]) -> str:
    """Git Bash hands MSYSTEM to what it starts, and cmd PROMPT. PowerShell leaves no such mark."""
    if platform != "win32" or "MSYSTEM" in environ:
        return "posix"
    return "cmd" if "PROMPT" in environ else "powershell"


def write_command(command: Command, shell: str) -> str:
    if shell == "powershell":
        settings = [f"$env:{name} = {_single_quoted(value)};" for name, value in command.env.items()]
        words = [quote_for(shell, word) for word in command.argv]
        return " ".join([*settings, *(["&"] if words[0].startswith("'") else []), *words])
    if shell == "cmd":
        settings = [f"set {_for_cmd(f'{name}={value}')} &&" for name, value in command.env.items()]
        return " ".join([*settings, *map(_for_cmd, command.argv)])
    return str(command)


def quote_for(shell: str, word: str) -> str:
    if shell == "powershell":
        return word if re.fullmatch(r"-[\w-]+|[\w./\\:=+]+", word) else _single_quoted(word)
    return _for_cmd(word) if shell == "cmd" else shlex.quote(word)


def _single_quoted(word: str) -> str:
    """PowerShell takes curly single quotes for plain ones."""
    return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'"


def _for_cmd(word: str) -> str:
    """A doubled quote, unlike \\", leaves cmd inside the quotes, where & and | are plain."""
    if re.fullmatch(r"[\w./\\:+-]+", word):
        return word
    inner = re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + match[2] * 2, word)
    return '"' + inner.replace("%", "%%") + '"'


def for_llama_swap(word: str) -> str:
    """Before it splits a command, llama-swap expands ${...} and looks at each line's two ends.

    Closing and reopening the quotes hides both from it, and changes nothing in the word.
    """
    return shlex.quote(word).replace("${", "$''{").replace("\n", "''\n''")


def for_systemd(word: str) -> str:
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w%@+=:,./-]+", word, re.ASCII):
        return word
    return '"' + "".join(map(_escaped, word)) + '"'


def _escaped(character: str) -> str:
    if character.isprintable():
        return "\\" * (character in '"\\') + character
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
