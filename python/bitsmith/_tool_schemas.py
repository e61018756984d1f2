"""A function as a tool: its type hints and Google-style docstring give the schema that transformers would."""

import enum
import inspect
import json
import re
import types
import typing
from typing import Any

_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    type(None): "null",
    list: "array",
    tuple: "array",
    dict: "object",
}


def _one_or_list(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def _union_schema(members: tuple[Any, ...]) -> dict[str, Any]:
    options = [_hint_schema(member) for member in members if member is not type(None)]
    schema: dict[str, Any] = {"anyOf": options}
    if len(options) == 1:
        schema = options[0]
    elif all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
        schema = {"type": _one_or_list(sorted({option["type"] for option in options}))}
    return schema | {"nullable": True} if len(options) < len(members) else schema


def _hint_schema(hint: Any) -> dict[str, Any]:
    """Raises KeyError for a type that JSON does not have."""
    kind, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Any:
        return {}
    if kind is typing.Union or kind is types.UnionType:
        return _union_schema(members)
    if kind is typing.Literal or isinstance(kind, enum.EnumMeta):
        values = list(members) or [member.value for member in hint]
        return {"type": _one_or_list(list(dict.fromkeys(_TYPE_NAMES[type(v)] for v in values))), "enum": values}
    schema: dict[str, Any] = {"type": _TYPE_NAMES[kind]}
    if members and (kind is list or members[-1] is ...):
        schema["items"] = _hint_schema(members[0])
    elif members and kind is tuple:
        schema["prefixItems"] = [_hint_schema(member) for member in members]
    elif members:
        schema["additionalProperties"] = _hint_schema(members[-1])
    return schema


def _argument_texts(section: str) -> dict[str, str]:
    """An entry is `name: text` or `name (type): text`, and goes on in the lines that are indented further."""
    texts: dict[str, list[str]] = {}
    lines: list[str] = []
    indent = len(section)
    for line in section.splitlines():
        entry = re.match(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)", line)
        if entry and len(entry[1]) <= indent:
            indent, lines = len(entry[1]), [entry[3]]
            texts[entry[2]] = lines
        else:
            lines.append(line)
    return {name: " ".join(filter(None, map(str.strip, parts))) for name, parts in texts.items()}


def _parameter_schema(where: str, hint: Any, text: str | None) -> dict[str, Any]:
    if hint is None or text is None:
        raise ValueError(f"{where} needs a type hint, and a line under 'Args:' in the docstring")
    try:
        schema = _hint_schema(hint)
    except KeyError:
        raise ValueError(f"{where} has the type {hint}, which JSON lacks; give the tool as a dict") from None
    if choices := re.search(r"\(choices:(.*)\)$", text, re.IGNORECASE):
        schema["enum"] = [value.strip() if isinstance(value, str) else value for value in json.loads(choices[1])]
        text = text[: choices.start()].strip()
    return schema | {"description": text}


def tool_schema(tool: Any) -> Any:
    """Anything but a function is returned as it is."""
    if not inspect.isroutine(tool):
        return tool
    docstring = inspect.getdoc(tool)
    if not docstring:
        raise ValueError(f"the tool {tool.__name__} needs a docstring")
    summary, *rest = re.split(r"(?m)^\s*(Args|Returns|Raises):", docstring)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    texts, hints = _argument_texts(sections.get("Args", "")), typing.get_type_hints(tool)
    parameters = [
        p for p in inspect.signature(tool).parameters.values() if p.name in hints or p.name not in ("self", "cls")
    ]

    properties = {
        p.name: _parameter_schema(f"the argument {p.name} of {tool.__name__}", hints.get(p.name), texts.get(p.name))
        for p in parameters
    }
    required = [p.name for p in parameters if p.default is p.empty]
    schema = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    function: dict[str, Any] = {"name": tool.__name__, "description": summary.strip(), "parameters": schema}
    try:
        function["return"] = _hint_schema(hints["return"])
    except KeyError:
        return {"type": "function", "function": function}
    if "Returns" in sections:
        function["return"]["description"] = sections["Returns"].strip()
    return {"type": "function", "function": function}
