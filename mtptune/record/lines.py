"""A recording's lines: which requests get one, and what is left out of it."""

import codecs
import json
import re
from datetime import datetime
from typing import Any

_GENERATING = re.compile(r"(/v1/messages|(?:/v1)?/(?:chat/completions|completions?|responses))/?$")
# Only a name's end counts, or max_tokens would go too.
_KEY_NAME = re.compile(
    "(KEYS?|TOKEN|SECRET|PASSW(OR)?D|CREDENTIALS?|AUTH|AUTHORIZATION|BEARER|COOKIES?|HEADERS)$", re.IGNORECASE
)
# Where else the APIs carry keys: a remote tool's login, and what a client passes on to a gateway.
_HOLDERS = ("tools", "mcp_servers", "metadata", "extra_body")
_OPENING = b'{"method":"POST","url":"/'


def endpoint_of(method: str, path: str) -> str | None:
    """The endpoint of a request that generates text. A prefix is dropped, as a gateway's may hold a key."""
    found = _GENERATING.search(path) if method == "POST" else None
    return found[1] if found else None


def line_for(endpoint: str, time: datetime, body: bytes) -> bytes | None:
    """One line of an OpenAI batch file, or None if the body is not a JSON object."""
    try:
        request = json.loads(body)
        if not isinstance(request, dict):
            return None
        entry = {
            "method": "POST",
            "url": endpoint,
            "time": time.isoformat(timespec="milliseconds"),
            "body": _without_keys(request),
        }
        return json.dumps(entry, separators=(",", ":"), allow_nan=False).encode() + b"\n"
    except (ValueError, RecursionError):
        return None


def starts_a_recording(head: bytes) -> bool:
    """Whether a file that begins so is a recording. Any line may be torn, and an editor may add spaces."""
    for line in head.removeprefix(codecs.BOM_UTF8).splitlines():
        bare = b"".join(line.split())
        if not _OPENING.startswith(bare):
            fields, body, _ = bare.partition(b'"body":')
            return bare.startswith(_OPENING) and (not body or b'"time":' in fields)
    return True


def _without_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _without_keys(field) if name in _HOLDERS else field
        for name, field in value.items()
        if isinstance(field, bool) or not _KEY_NAME.search(name)
    }
