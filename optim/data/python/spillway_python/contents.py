"""Contents that did not come as a string.

Every check reads a content as text, but some templates write the original otherwise than its text. So the text keeps
the original, and since any edit gives a plain string, it never keeps one that is out of date.
"""

import json
from typing import Any

from .reasoning import THINK, Tags
from .values import Json

# On a message that was given within the assistant's message before it, as Gemma 4's `tool_responses` are.
WITHIN = "within_the_last"


def joined(parts: list[Json], tags: Tags) -> str:
    return "".join(part["text"] if "text" in part else tags.around(part["thinking"]) for part in parts)


class Parts(str):
    parts: list[Json]

    def __new__(cls, parts: list[Json]) -> "Parts":
        text = super().__new__(cls, joined(parts, THINK))
        text.parts = parts
        return text


class Structure(str):
    """A tool's result, as JSON."""

    value: Any

    def __new__(cls, value: Any) -> "Structure":
        text = super().__new__(cls, json.dumps(value, ensure_ascii=False))
        text.value = value
        return text


def with_own_tags(turn: Json, tags: Tags) -> Json:
    """A system prompt may show reasoning, in the middle of its text."""
    content = turn["content"]
    if isinstance(content, Parts) and any("thinking" in part for part in content.parts):
        return turn | {"content": joined(content.parts, tags)}
    return turn


def with_parts(turn: Json, always: bool) -> Json:
    content = turn["content"]
    if isinstance(content, Parts):
        return turn | {"content": content.parts}
    return turn | {"content": [{"type": "text", "text": content}]} if always and isinstance(content, str) else turn


def with_structure(turn: Json) -> Json:
    return turn | {"content": turn["content"].value} if isinstance(turn["content"], Structure) else turn


def with_results_within(messages: list[Json]) -> list[Json]:
    """Puts together again what was given as one message."""
    turns: list[Json] = []
    for turn in messages:
        if not turn.get(WITHIN) or not turns or turns[-1]["role"] != "assistant":
            turns.append(turn)
        elif turn["role"] == "assistant":
            turns[-1] = turns[-1] | {"content": turn["content"]}
        else:
            result = {"name": turn["name"], "response": with_structure(turn)["content"]}
            turns[-1] = turns[-1] | {"tool_responses": [*turns[-1].get("tool_responses", ()), result]}
    return turns
