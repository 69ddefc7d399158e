"""YAML as the Go tools read it: every scalar is text, so that `-fa on` and `0.60` stay as typed."""

import json

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from mtptune.check.setups.entry import Layout, Quote, Span, command_layout, line_end


def fields(node: Node | None) -> dict[str, Node]:
    """With those that `<<` merges in. Empty for anything but a mapping."""
    found: dict[str, Node] = {}
    pairs = node.value if isinstance(node, MappingNode) else ()
    for key, value in pairs:
        if key.value == "<<":
            for merged in reversed(items(value) or [value]):
                found |= fields(merged)
    return found | {str(key.value): value for key, value in pairs if key.value != "<<"}


def items(node: Node | None) -> list[Node]:
    return list(node.value) if isinstance(node, SequenceNode) else []


def scalar(node: Node | None) -> str | None:
    return str(node.value) if isinstance(node, ScalarNode) and not node.tag.endswith(":null") else None


def span_of(node: Node) -> Span:
    return node.start_mark.index, node.end_mark.index


def is_within(node: Node, outer: Node) -> bool:
    """An alias has the place of its anchor."""
    return outer.start_mark.index <= node.start_mark.index < outer.end_mark.index


def as_scalar(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def scalar_layout(text: str, node: Node, quote: Quote) -> Layout:
    """Of a command line that is one scalar, in any of YAML's styles."""
    (start, end), style = span_of(node), getattr(node, "style", None)
    if style in ("|", ">"):
        span = (line_end(text, start), end)
        continued = " \\" if "\\\n" in text[start:end] else ""
        return command_layout(text, span, quote, new_line=continued)
    if style == '"':
        return command_layout(text, (start + 1, end - 1), lambda word: as_scalar(quote(word))[1:-1])
    if style == "'":
        return command_layout(text, (start + 1, end - 1), lambda word: quote(word).replace("'", "''"))
    return command_layout(text, (start, end), quote)


def with_field(text: str, mapping: Node, line: str) -> str:
    """A new first field, since only there is the place sure whatever the others hold."""
    first = mapping.value[0][0].start_mark
    gap = ", " if getattr(mapping, "flow_style", None) else "\n" + " " * first.column
    return f"{text[: first.index]}{line}{gap}{text[first.index :]}"
