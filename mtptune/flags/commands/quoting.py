"""Writing a command so that a given shell reads it back as the same words."""

import re

from mtptune.flags.commands.command import Command


def write_command(command: Command, shell: str) -> str:
    if shell == "powershell":
        settings = [f"$env:{name} = {_single_quoted(value)};" for name, value in command.env.items()]
        words = [
            word if re.fullmatch(r"-[\w-]+|[\w./\\:=+]+", word) else _single_quoted(word)
            for word in command.argv
        ]
        return " ".join([*settings, *(["&"] if words[0].startswith("'") else []), *words])
    if shell == "cmd":
        settings = [f"set {_for_cmd(f'{name}={value}')} &&" for name, value in command.env.items()]
        return " ".join([*settings, *map(_for_cmd, command.argv)])
    return str(command)


def _single_quoted(word: str) -> str:
    """PowerShell takes curly single quotes for plain ones."""
    return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'"


def _for_cmd(word: str) -> str:
    """A doubled quote, unlike \\", leaves cmd inside the quotes, where & and | are plain."""
    if re.fullmatch(r"[\w./\\:+-]+", word):
        return word
    inner = re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + match[2] * 2, word)
    return '"' + inner.replace("%", "%%") + '"'
