"""The tools of the built-in coding agent."""

from typing import Any

_TOOLS = {
    "read_file": ("Read a file.", ("path",)),
    "edit_file": ("Replace old text with new.", ("path", "old", "new")),
    "write_file": ("Create a file.", ("path", "content")),
    "search": ("Find text in the project.", ("pattern",)),
    "run": ("Run a shell command.", ("command",)),
}
TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {argument: {"type": "string"} for argument in arguments},
                "required": list(arguments),
            },
        },
    }
    for name, (description, arguments) in _TOOLS.items()
]
TOOLS_AS_TEXT = "To use a tool, write its name and then its arguments as JSON.\n" + "\n".join(
    f"{name}({', '.join(arguments)}): {description}" for name, (description, arguments) in _TOOLS.items()
)
