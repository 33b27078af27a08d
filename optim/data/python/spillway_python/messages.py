"""Brings chats, as people have them, into the form that chat templates expect."""

import re
from typing import Any

from . import tools
from .contents import WITHIN, Parts, Structure
from .errors import BadRow, brief
from .reasoning import REASONING, without_reasoning
from .values import Json, first_key, is_off, objects, present, string, unpacked

ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "observation": "tool",
}
RESULT_ROLES = ("tool", "ipython", "environment")
KNOWN_ROLES = ("system", "developer", "user", "assistant", *RESULT_ROLES)
CALL_ROLES = ("function_call", "tool_call")
SWITCHES = ("weight", "loss", "train", "training", "loss_mask", "label")  # Any that is off makes a turn context.
MEDIA = re.compile(
    r"(decoded_|input_)?(image|img|picture|photo|screenshot|video|audio)s?"
    r"(_?(url|uri|path|file|filename|name|base64|b64|bytes|data|\d+)s?)?|pixel_values",
    re.IGNORECASE,
)
TEXT_PARTS = ("text", "input_text", "output_text", "thinking", "reasoning")
SYSTEM = ("system", "system_prompt", "system_message")


def refuse_media(value: Json, name: str) -> None:
    for key, entry in value.items():
        if MEDIA.fullmatch(str(key)) and entry and unpacked(entry):
            raise BadRow(
                f"{name} has `{key}` attached, which the model cannot see, so it would learn to make up descriptions; "
                f"remove such rows, or the key if the text does not depend on it"
            )


def role_of(raw: Json) -> str:
    role = str(raw.get("role", raw.get("from"))).strip().lower()
    return ROLES.get(role, role)


def is_context(value: Json) -> bool:
    return any(is_off(value[key]) for key in SWITCHES if key in value)


def is_part(value: Any) -> bool:
    """A tool's result may have a `type` of its own."""
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    return kind in TEXT_PARTS or bool(MEDIA.fullmatch(kind))


def read_parts(given: list[Any], name: str, role: str) -> Json:
    """The content, and what else the parts say about their message."""
    parts: list[Json] = []
    switched_off = set()
    for raw in given:
        if isinstance(raw, str):
            parts.append({"type": "text", "text": raw})
            continue
        part = present(objects([raw], name)[0])
        kind = part.get("type", "text")
        if kind not in TEXT_PARTS:
            raise BadRow(
                f"{name} has a part of type {brief(kind)}, but only text can be trained on; remove such rows, or the "
                "part if the text does not depend on it"
            )
        refuse_media(part, name)
        key = next((key for key in ("text", "value", "content", "thinking") if key in part), None)
        if not key:
            raise BadRow(f"{name} has a part without text; its keys are {brief(list(part))}")
        kind = "thinking" if kind in REASONING else "text"
        parts.append({"type": kind, kind: string(part[key], name)})
        switched_off.add(is_context(part))
    if len(switched_off) > 1:
        raise BadRow(f"{name} has parts that are to be trained on and parts that are not; mark whole messages")
    found: Json = {"weight": 0} if True in switched_off else {}
    if role == "assistant" and (thoughts := [part["thinking"] for part in parts if "thinking" in part]):
        found[REASONING[0]] = "".join(thoughts)
        parts = [part for part in parts if "text" in part]
    return found | {"content": Parts(parts) if parts else ""}


def written_calls(turn: Json) -> str:
    """OLMo's data has its calls as finished text, which only its own templates take."""
    calls = turn.get("function_calls")
    return calls if isinstance(calls, str) else ""


def message(given: Json, name: str, defined: list[Json], is_padded: bool) -> Json:
    """A turn that is not to be trained on gets the weight 0."""
    raw = present(given)
    refuse_media(raw, name)
    if raw.get("train_detail"):
        raise BadRow(f"{name} has train_detail, but only whole messages can be marked; use `train: false`")
    role = role_of(raw)
    content = raw.get("content", raw.get("value"))
    result = {key: value for key, value in raw.items() if key not in ("from", "value", "tool_calls", "function_call")}
    calls = unpacked(raw.get("tool_calls") or raw.get("function_call"))
    if role in CALL_ROLES:
        is_padded = is_padded and not isinstance(content, str)
        role, calls, content = "assistant", calls or unpacked(content), None
    if role not in KNOWN_ROLES:
        named = raw.get("role", raw.get("from"))
        raise BadRow(f"{name} has the role {brief(named)}; use system, user, assistant or tool")
    if calls:
        listed = objects([calls] if isinstance(calls, dict) else calls, f"{name}.tool_calls")
        result["tool_calls"] = [tools.call(call, name, defined, is_padded) for call in listed]
    elif content is None and not written_calls(raw):
        raise BadRow(f"{name} has no content; its keys are {brief(list(raw))}")

    has_parts = isinstance(content, list) and any(map(is_part, content))
    if role in RESULT_ROLES and isinstance(content, dict | list) and not has_parts:
        content = Structure(content)
    if isinstance(content, list):
        result |= read_parts(content, f"{name}.content", role)
    else:
        result["content"] = "" if content is None else string(content, f"{name}.content")
    # Templates differ in the name that they know reasoning by.
    if reasoning := next((string(result[key], f"{name}.{key}") for key in REASONING if result.get(key)), None):
        result |= dict.fromkeys(REASONING, reasoning)
    return result | {"role": role} | ({"weight": 0} if is_context(raw) else {})


def is_target(turn: Json) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight") != 0)


def one_by_one(given: Json, name: str) -> list[Json]:
    """Gemma 4's form has the calls, their results and the answer in one message, and the results are no targets."""
    raw = present(given)
    responses = unpacked(raw.pop("tool_responses", None))
    if not responses or role_of(raw) != "assistant":
        return [given]
    turns = [raw | {"content": ""}] if raw.get("tool_calls") else []
    for response in map(present, objects(responses, f"{name}.tool_responses")):
        if "response" not in response:
            raise BadRow(f"{name} has the tool response {brief(response)}, which needs a name and a response")
        value = response["response"]
        content = value if isinstance(value, str) else Structure(value)
        turns.append({"role": "tool", "name": response.get("name", "unknown"), "content": content, WITHIN: True})
    if raw.get("content"):
        answer = without_reasoning(raw) | {"tool_calls": None, WITHIN: True} if raw.get("tool_calls") else raw
        turns.append(answer)
    return turns


def chat(row: Json, key: str) -> list[Json]:
    """The messages under a key, in OpenAI's form or ShareGPT's."""
    listed = objects([row[key]] if isinstance(row[key], dict) else row[key], key)
    is_padded = isinstance(row[key], list) and any(raw.get("tool_calls", ()) is None for raw in listed)
    defined = tools.definitions(row)
    turns: list[Json] = []
    for i, raw in enumerate(listed):
        turn, *rest = (message(one, f"{key}[{i}]", defined, is_padded) for one in one_by_one(raw, f"{key}[{i}]"))
        # Calls that stand as messages of their own are part of the answer before them.
        is_call = role_of(present(raw)) in CALL_ROLES
        if is_call and turns and turns[-1]["role"] == "assistant" and is_target(turns[-1]) == is_target(turn):
            turns[-1]["tool_calls"] = turns[-1].get("tool_calls", []) + turn["tool_calls"]
        else:
            turns += [turn, *rest]
    return turns


def text_or_chat(row: Json, key: str, role: str) -> list[Json]:
    if isinstance(row[key], list | dict):
        return chat(row, key)
    return [{"role": role, "content": string(row[key], key)}]


def as_context(turns: list[Json]) -> list[Json]:
    return [{**turn, "weight": 0} for turn in turns]


def with_system(row: Json, messages: list[Json]) -> list[Json]:
    key = next((key for key in SYSTEM if row.get(key)), None)
    if not key or any(turn["role"] == "system" for turn in messages[:1]):
        return messages
    return [{"role": "system", "content": string(row[key], key)}, *messages]


def has_setting(row: Json) -> bool:
    """Whether the row has more for the model to see than its prompt holds, so that it needs a chat."""
    prompt = str(row.get("prompt", ""))
    lacks_system = any(str(row[key]).strip() not in prompt for key in SYSTEM if row.get(key))
    return lacks_system or any(unpacked(row.get(key)) for key in ("history", "tools"))


def alpaca_question(row: Json, keys: tuple[str, ...] = ("instruction", "input", "context")) -> list[Json]:
    history = unpacked(row.get("history") or [])
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow(f"history is {brief(history)}, but must be a list of [instruction, output] pairs")
    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": string(question, "history")})
        messages.append({"role": "assistant", "content": string(answer, "history")})
    parts = [string(row.get(key, ""), key) for key in keys]
    return [*messages, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def alpaca(row: Json) -> list[Json]:
    key = first_key(row, "output", "response")
    return [*alpaca_question(row), {"role": "assistant", "content": string(row[key], key)}]
