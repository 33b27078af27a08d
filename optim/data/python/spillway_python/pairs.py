"""Reads a row of preferences as two chats or two texts that start alike."""

from itertools import takewhile

from . import messages
from .errors import BadRow
from .reasoning import REASONING
from .template import shared_length
from .values import Json, first_key, string

SIDES = ("chosen", "rejected")
QUESTION = ("instruction", "question", "input", "context")


def is_pair(row: Json) -> bool:
    return all(side in row for side in SIDES)


def is_plain(row: Json) -> bool:
    """Whether the row is text to be joined as it is, with no chat template."""
    is_chat = any(key in row for key in ("messages", "conversations", "system", "history")) or messages.has_setting(row)
    has_question = "prompt" not in row and any(key in row for key in QUESTION)
    return not (is_chat or has_question or any(isinstance(row.get(key), list | dict) for key in ("prompt", *SIDES)))


def texts(row: Json) -> tuple[str, str, str]:
    """The prompt and the two answers. Without a prompt, it is the words that both sides start with."""
    chosen, rejected = (string(row[side], side) for side in SIDES)
    if "prompt" in row:
        return string(row["prompt"], "prompt"), chosen, rejected
    shared = chosen[: shared_length(chosen, rejected)]
    if not all(side[len(shared) : len(shared) + 1].isspace() or side == shared for side in (chosen, rejected)):
        shared = shared[: shared.rfind(" ")] if " " in shared else shared
    return shared, chosen[len(shared) :], rejected[len(shared) :]


def question(row: Json) -> list[Json]:
    if isinstance(row.get("prompt"), list | dict):
        return messages.chat(row, "prompt")
    for key in ("conversations", "messages"):
        if key in row:
            turns = messages.chat(row, key)
            # Some data sets keep the chosen chat here, for supervised training.
            return turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
    keys = ("prompt",) if "prompt" in row else QUESTION
    first_key(row, "prompt", *keys)
    return messages.alpaca_question(row, keys)


def said(turn: Json) -> tuple[object, ...]:
    """A turn without its ids and notes."""
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return turn["role"], turn["content"], turn.get(REASONING[0]), calls


def chat(row: Json, side: str) -> list[Json]:
    """With the prompt."""
    turns = messages.text_or_chat(row, side, "assistant")
    if not turns or turns[-1]["role"] != "assistant":
        raise BadRow(f"{side} must end in the assistant's answer")
    if turns[0]["role"] == "assistant":
        asked = question(row)
        turns = turns if turns[: len(asked)] == asked else asked + turns
    elif isinstance(row.get("prompt"), list) and turns[: len(asked := question(row))] != asked:
        # The side may repeat the prompt's questions without its system message.
        turns = [turn for turn in asked if turn not in turns] + turns
    return [*turns[:-1], {key: value for key, value in turns[-1].items() if key != "weight"}]


def chats(row: Json) -> list[list[Json]]:
    """The turns that both sides start with are context. Most sides differ only in their last answer."""
    sides = [chat(row, side) for side in SIDES]
    pairs = zip(*(turns[:-1] for turns in sides), strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: said(pair[0]) == said(pair[1]), pairs))
    return [messages.as_context(turns[:shared]) + turns[shared:] for turns in sides]
