"""Taking out of text what should not be pasted in public: whose home a path is in, and secrets."""

import re
from contextlib import suppress
from pathlib import Path

from mtptune.core.secrets import SECRET_WORDS

# A path starts a word, or follows the `=`, `:` or `,` of an option or a list.
_START = r"(?<![\w.~-])"
_NAME = r"""[^/\\\s'":;,]+"""
_HOMES = re.compile(
    rf"""{_START}(?:
        (?:/var|/usr|/export)?/home/{_NAME}
      | (?:[A-Za-z]:|/mnt/[a-z])?[/\\]+Users[/\\]+(?:[^/\\'":;,\n]{{1,64}}?(?=[/\\])|{_NAME})
      | /root(?![\w.-])
    )""",
    re.VERBOSE,
)
_MOUNTS = re.compile(rf"{_START}((?:/run)?/media)/{_NAME}(?=/)")
_VALUE = r"""(?:\$?'[^']*'|"[^"]*"|[^\s'"])+"""
_VARIABLE = rf"\b(?i:\w{{0,64}}(?:{SECRET_WORDS}))"
_SECRETS = re.compile(rf"((?<![\w-])(?:--api-key|--hf-token|-hft)[ =]|{_VARIABLE}=){_VALUE}")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]+@")


def redacted(text: str) -> str:
    with suppress(RuntimeError):  # an account without a home
        if len(Path.home().parts) > 1:
            text = re.sub(rf"{_START}{re.escape(str(Path.home()))}(?![\w.-])", "~", text)
    text = _MOUNTS.sub(r"\1/USER", _HOMES.sub("~", text))
    return _CREDENTIALS.sub("", _SECRETS.sub(r"\1REDACTED", text))


def redacted_command(line: str) -> str:
    """A shell expands `~` only outside quotes."""
    return re.sub(r"(^| |=)'~/", r"\1~/'", redacted(line))
