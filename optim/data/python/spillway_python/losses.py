"""Finds out whether a template drops any of a chat's text, which many do without a word.

Searching its output would not tell: templates trim and escape, and a short text may stand there by chance. So the chat
is rendered once more, with a number at both ends of every text.
"""

import re
from contextlib import suppress
from dataclasses import replace

from . import tools
from .errors import BadRow, brief
from .messages import written_calls
from .reasoning import REASONING, split_reasoning
from .sandbox import Rejected
from .template import Chat, Template
from .values import Json

MARK = "90417{:07d}"
MARKS = re.compile(r"90417\d{7}")
LEADING_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z]+\])?\s*")
TAGS = re.compile(r"<[^<>\s]+>|\[/?[A-Z]+\]|\s+")
EARLIER_REASONING = "the earlier reasoning"


class LostText(BadRow):
    def __init__(self, what: str, text: str) -> None:
        super().__init__(
            f"the model's chat template leaves out {what} {brief(text)}; write it into a message that the template "
            "keeps, remove it, or give --chat-template one that has a place for it"
        )


class MarkedChat:
    """The tools, and the messages through the answer at `last`. The reasoning of those before it may be left out where
    the model does not see it at inference either."""

    def __init__(self, chat: Chat, last: int) -> None:
        self.texts: dict[str, tuple[int, str, str]] = {}  # For each mark: its message, what it marks, and the text.
        marked = [self.marked(turn, i, i == last) for i, turn in enumerate(chat.messages[: last + 1])]
        defined = chat.tools and [self.marked_tool(tool, chat.messages[:last]) for tool in chat.tools]
        self.chat = replace(chat, messages=marked + chat.messages[last + 1 :], tools=defined)
        self.original = chat
        self.last = last

    def mark(self, index: int, what: str, text: str) -> str:
        mark = MARK.format(len(self.texts))
        self.texts[mark] = index, what, text
        return mark

    def around(self, text: str, index: int, what: str, start: bool = True, end: bool = True) -> str:
        """Within any white space and leading tag, which templates look for."""
        if not text.strip():
            return text
        stop = len(text.rstrip())
        begin = min(stop, lead.end() if (lead := LEADING_TAG.match(text)) else 0)
        first, second = (self.mark(index, what, text) if wanted else "" for wanted in (start, end))
        return text[:begin] + first + text[begin:stop] + second + text[stop:]

    def marked_tool(self, tool: Json, turns: list[Json]) -> Json:
        """It counts as part of the first message."""
        function = tool.get("function")
        if not isinstance(function, dict) or not function.get("name") or tools.is_described(function, turns):
            return tool
        name = str(function["name"])
        return {**tool, "function": {**function, "name": name + self.mark(0, "the definition of the tool", name)}}

    def marked(self, turn: Json, index: int, is_last: bool) -> Json:
        if turn["role"] != "assistant":
            return {**turn, "content": self.around(turn["content"], index, f"the {turn['role']} message")}
        reasoning, answer = split_reasoning(turn["content"])
        thought = "the reasoning" if is_last else EARLIER_REASONING
        if TAGS.sub("", reasoning):
            reasoning = self.around(reasoning, index, thought, end=False)
        what = "the text beside a tool call," if "tool_calls" in turn else "the answer"
        result = {**turn, "content": reasoning + self.around(answer, index, what, start=is_last)}
        if turn.get(REASONING[0]):
            result |= dict.fromkeys(REASONING, self.around(turn[REASONING[0]], index, thought))
        if calls := written_calls(turn):
            result["function_calls"] = self.around(calls, index, "the tool call")
        if "tool_calls" in turn:
            result["tool_calls"] = []
            for call in turn["tool_calls"]:
                name = str(call["function"]["name"])
                function = {**call["function"], "name": name + self.mark(index, "the tool call", name)}
                result["tool_calls"].append({**call, "function": function})
        return result

    def require(self, template: Template, messages: range, count: int, prompt: bool = False) -> None:
        """That the texts of `messages` are in what the first `count` render as, and before the last of them ends."""
        wanted = {mark: entry for mark, entry in self.texts.items() if entry[0] in messages}
        try:
            found = MARKS.findall(template.render(self.chat, count, prompt))
        except BadRow:  # The template checks names or parses contents, so a search has to do.
            text = template.render(self.original, count, prompt)
            found = [mark for mark, entry in wanted.items() if entry[2].strip() in text]
        else:
            if count > messages.stop and (
                own := [mark for mark in found if wanted.get(mark, (-1,))[0] == messages[-1]]
            ):
                found = found[: len(found) - found[::-1].index(own[-1])]
        lost = sorted(wanted.keys() - set(found))
        for mark in lost:
            if wanted[mark][1] != EARLIER_REASONING:
                raise LostText(*wanted[mark][1:])
        if lost and not prompt:
            with suppress(Rejected):
                for mark in MARKS.findall(template.render(self.chat, self.last, prompt=True)):
                    if mark in lost:
                        raise LostText(*wanted[mark][1:])
