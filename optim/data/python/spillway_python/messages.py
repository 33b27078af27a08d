"""Brings chats, as people have them, into the form that chat templates expect."""

import json
from typing import Any

from .errors import BadRow, brief

Json = dict[str, Any]

ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
}
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def present(value: Json) -> Json:
    """Tables exported to JSON give null for what a row lacks, and templates test only whether a key is there."""
    return {key: entry for key, entry in value.items() if entry is not None}


def unpacked(value: Any) -> Any:
    """Nested values are often stored as strings of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def string(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):  # An answer such as 42, from a spreadsheet.
        return str(value)
    raise BadRow(f"{name} is {brief(value)}, but must be a string")


def objects(value: Any, name: str) -> list[Json]:
    value = unpacked(value)
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise BadRow(f"{name} is {brief(value)}, but must be a list of objects")
    return [present(entry) for entry in value]


def content_of(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return string(value, name)
    parts = objects(value, name)
    for part in parts:
        if "text" not in part:
            raise BadRow(f"{name} has a part of type {brief(part.get('type'))}, but only text can be trained on")
    return "".join(string(part["text"], name) for part in parts)


def tool_call(call: Json, name: str) -> Json:
    function = call.get("function", call)
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow(f"{name} has the tool call {brief(call)}, which needs a name and arguments")
    # Templates write the arguments as JSON themselves, and would quote a string a second time.
    function = {**function, "arguments": unpacked(function.get("arguments") or {})}
    return {**call, "function": function} if "function" in call else {"type": "function", "function": function}


def message(raw: Json, name: str) -> Json:
    given = raw.get("role", raw.get("from"))
    role = str(given).strip().lower()
    role = ROLES.get(role, role)
    content = raw.get("content", raw.get("value"))
    result = {key: value for key, value in raw.items() if key not in ("from", "value", "tool_calls", "function_call")}
    calls = raw.get("tool_calls") or raw.get("function_call")
    if role == "function_call":
        role, calls, content = "assistant", content, None
    if role not in KNOWN_ROLES:
        raise BadRow(f"{name} has the role {brief(given)}; use system, user, assistant or tool")
    if calls:
        calls = unpacked(calls)
        listed = objects([calls] if isinstance(calls, dict) else calls, f"{name}.tool_calls")
        result["tool_calls"] = [tool_call(call, name) for call in listed]
    elif content is None:
        raise BadRow(f"{name} has no content; its keys are {brief(list(raw))}")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    return {**result, "role": role, "content": "" if content is None else content_of(content, f"{name}.content")}


def chat(row: Json, key: str) -> list[Json]:
    """The messages under a key, in OpenAI's form or ShareGPT's."""
    return [message(raw, f"{key}[{i}]") for i, raw in enumerate(objects(row[key], key))]


def with_system(row: Json, messages: list[Json]) -> list[Json]:
    if not row.get("system") or any(turn["role"] == "system" for turn in messages[:1]):
        return messages
    return [{"role": "system", "content": string(row["system"], "system")}, *messages]


def answer_key(row: Json, *keys: str) -> str:
    for key in keys:
        if key in row:
            return key
    raise BadRow(f"the row has no {keys[0]}; its keys are {brief(list(row))}")


def alpaca(row: Json) -> list[Json]:
    history = unpacked(row.get("history") or [])
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"history is {brief(history)}, but must be a list of [instruction, output] pairs")
    parts = [string(row.get(key, ""), key) for key in ("instruction", "input", "context")]
    key = answer_key(row, "output", "response")
    messages = []
    for question, answer in [*history, ("\n\n".join(filter(None, parts)), string(row[key], key))]:
        messages.append({"role": "user", "content": string(question, "history")})
        messages.append({"role": "assistant", "content": string(answer, "history")})
    return messages
