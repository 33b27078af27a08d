"""Brings tool definitions and calls into the form that templates get at inference."""

import json
import re
from typing import Any

from .errors import BadRow, brief
from .values import Json, objects, present, unpacked

MAY_BE_NULL = ("default", "const")  # In a schema that nobody has padded.


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """A table has one type for a whole column, so it gives every object the keys of all others, as null."""
    if isinstance(value, list):
        return [without_nulls(entry, keep) for entry in value]
    if isinstance(value, dict):
        return {key: without_nulls(entry, keep) for key, entry in value.items() if entry is not None or key in keep}
    return value


def definitions(row: Json) -> list[Json]:
    given = row.get("tools") or row.get("functions") or []
    if "tools" not in row and not (isinstance(given, list) and all(isinstance(entry, dict) for entry in given)):
        return []  # Something else that goes by the name of functions.
    listed = unpacked(given)
    tools = objects([listed] if isinstance(listed, dict) else listed or [], "tools")
    if not isinstance(given, str) and without_nulls(tools, MAY_BE_NULL) != tools:
        tools = without_nulls(tools)
    result = []
    for tool in tools:
        if "function" not in tool and "name" in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        function = tool.get("function")
        if isinstance(function, dict) and isinstance(function.get("parameters"), str):
            tool = {**tool, "function": {**function, "parameters": unpacked(function["parameters"])}}
        result.append(tool)
    return result


def is_described(function: Json, turns: list[Json]) -> bool:
    """Data for templates that know no tools has their definitions in a prompt, and often beside it too."""
    name, description = str(function["name"]), str(function.get("description") or "").strip()
    named = rf"(?<!\w){re.escape(name)}(?!\w)" if description else rf"[\"'`]{re.escape(name)}[\"'`]"
    spellings = (description, *(json.dumps(description, ensure_ascii=plain)[1:-1] for plain in (False, True)))
    prompts = (turn["content"] for turn in turns if turn["role"] in ("system", "developer", "user"))
    return any(re.search(named, text) and any(one in text for one in spellings) for text in prompts)


def parameters_of(name: Any, tools: list[Json]) -> Json:
    for tool in tools:
        function = tool.get("function")
        if isinstance(function, dict) and function.get("name") == name and isinstance(function.get("parameters"), dict):
            properties = function["parameters"].get("properties")
            return properties if isinstance(properties, dict) else {}
    return {}


def call(raw: Json, name: str, tools: list[Json], is_padded: bool) -> Json:
    """Arguments that came as a string stay one, until it is known which form the template wants."""
    raw = present(raw)
    function = unpacked(raw.get("function", raw))
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow(f"{name} has the tool call {brief(raw)}, which needs a name and arguments")
    function = present(function)
    arguments = function.get("arguments") or function.pop("parameters", None) or {}
    if isinstance(arguments, dict):
        arguments = without_nulls(arguments, () if is_padded else tuple(parameters_of(function["name"], tools)))
    function["arguments"] = arguments
    if "function" in raw:
        return {**raw, "function": function}
    return {**({"id": raw["id"]} if "id" in raw else {}), "type": "function", "function": function}


def with_arguments(call: Json, as_text: bool) -> Json:
    arguments = call["function"]["arguments"]
    if not as_text:
        arguments = unpacked(arguments)
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
