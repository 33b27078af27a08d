"""Moves an answer's reasoning between a key of its own and the start of its content."""

import re
from typing import NamedTuple

from .values import Json

REASONING = ("reasoning_content", "thinking", "reasoning")
END_OF_REASONING = re.compile(r"</[\w:]*(?:think|thought|reason)\w*>|\[/THINK\]|<channel\|>")


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that an answer starts with, tags included, and the rest."""
    end = max((tag.end() for tag in END_OF_REASONING.finditer(content)), default=0)
    return content[:end], content[end:]


def without_reasoning(turn: Json) -> Json:
    return {key: value for key, value in turn.items() if key not in REASONING}


class Tags(NamedTuple):
    """What a model writes around its reasoning, white space included."""

    opening: str
    closing: str

    def around(self, reasoning: str) -> str:
        is_spaced = self.opening[-1].isspace()
        return self.opening + (reasoning.strip() if is_spaced else reasoning) + self.closing

    def inline(self, turn: Json) -> Json:
        if turn["role"] != "assistant" or not turn.get(REASONING[0]) or self.closing.strip() in turn["content"]:
            return turn
        return without_reasoning(turn) | {"content": self.around(turn[REASONING[0]]) + turn["content"]}

    def apart(self, turn: Json) -> Json:
        reasoning, tag, answer = turn["content"].partition(self.closing.strip())
        if turn["role"] != "assistant" or not tag or turn.get(REASONING[0]):
            return turn
        reasoning = reasoning.strip().removeprefix(self.opening.strip()).strip()
        return turn | dict.fromkeys(REASONING, reasoning) | {"content": answer.lstrip()}


THINK = Tags("<think>\n", "\n</think>\n\n")
KNOWN_TAGS = (THINK, Tags("[THINK]", "[/THINK]"), Tags("<|channel>thought\n", "\n<channel|>"))


def tags_in(text: str) -> Tags | None:
    return next((tags for tags in KNOWN_TAGS if any(tag.strip() in text for tag in tags)), None)
