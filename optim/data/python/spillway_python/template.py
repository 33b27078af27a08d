"""Renders a chat with one template, whose habits it learns from a few small chats."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from .contents import with_parts, with_results_within, with_structure
from .errors import BadRow
from .reasoning import REASONING, THINK, tags_in
from .sandbox import Program
from .tokenizer import Span, Tokenizer
from .values import Json

QUESTION = {"role": "user", "content": "Q1?"}
ANSWER = {"role": "assistant", "content": "A1!"}
RESULT: Json = {"role": "tool", "content": "T1.", "tool_call_id": "call00001"}
CALL: Json = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "F1", "arguments": {}}}],
}


@dataclass
class Chat:
    messages: list[Json]
    tools: list[Json] | None = None
    options: Json | None = None  # Further variables for the template, such as enable_thinking.
    blank: str | None = ""  # The content of a turn that only calls tools.
    keeps_parts: bool = False  # Whether contents that came as lists of parts go to the template as such.


def shared_length(first: str, second: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def any_of(words: set[str] | list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


class Template:
    def __init__(self, source: str, tokenizer: Tokenizer, today: datetime) -> None:
        self.program = Program(source, today)
        self.variables: Json = {**tokenizer.named, "documents": None}
        self.named_tags = tags_in(source)  # Around reasoning.
        self.tags = self.named_tags or tags_in(" ".join(tokenizer.added_tokens()))
        self.stops = tokenizer.stop_tokens()  # Those at which generation must stop.
        self.closers = any_of(self.stops)  # The tokens that end a turn.
        self.closes_turns = False  # Whether a token follows a chat's last answer.
        self.opener = ""  # The text that starts an assistant's turn.
        self.trailer = ""  # What follows the last turn only, and is no part of it.
        self.ending = ""  # What ends the last turn, if nothing ends the others.
        self.stands_for: dict[str, str] = {}  # For a token that ends only earlier answers, the stop that it replaces.
        self.holds_results = "tool_responses" in source
        self.needs_parts = self.dumps_results = False  # As the probes for these find them.

        in_parts = with_parts(QUESTION, always=True)
        self.needs_parts = "Q1?" not in self.tried(QUESTION) and "Q1?" in self.tried(in_parts)
        with suppress(BadRow):  # A template that rejects a probe may still take the user's chats.
            self.probe(any_of(tokenizer.added_tokens()))
        self.probe_call([token.content for token in tokenizer.added.values() if token.special])

        thought = dict.fromkeys(REASONING, "R1.")
        # Whether it writes reasoning that is given apart from the content, and that within an earlier answer.
        self.holds_reasoning = "R1." in self.tried(QUESTION, ANSWER | thought)
        self.keeps_inline = "R1." in self.tried(QUESTION, (self.tags or THINK).inline(ANSWER | thought), QUESTION)
        # Whether it writes the text beside a call as reasoning, or only after the call's result.
        beside = CALL | {"content": "R1."}
        self.thinks_aloud = "R1." in (text := self.tried(QUESTION, beside)) and text == self.tried(
            QUESTION, CALL | thought
        )
        self.defers_text = "R1." in self.tried(QUESTION, beside, RESULT, ANSWER).partition("T1.")[2]
        # Whether it makes JSON of a result even if that is JSON already.
        as_text, as_value = (self.tried(QUESTION, CALL, RESULT | {"content": one}) for one in ('{"T": 1}', {"T": 1}))
        self.dumps_results = '{"T": 1}' in as_value and '{"T": 1}' not in as_text

    def tried(self, *messages: Json) -> str:
        """Empty if the template rejects them."""
        with suppress(BadRow):
            return self.render(Chat(list(messages)), len(messages))
        return ""

    def probe(self, added: re.Pattern[str]) -> None:
        turns = {"Q1?": "user", "A1!": "assistant", "Q2?": "user", "A2!": "assistant"}
        chat = Chat([{"role": role, "content": text} for text, role in turns.items()])
        whole = self.render(chat, 4)
        after_first, after_last = (whole.partition(answer)[2].lstrip() for answer in ("A1!", "A2!"))
        first, last = added.match(after_first), added.match(after_last)
        ends = {token.group() for token in (first, last) if token}
        self.stops |= {end.group()} if (end := last or first) else set()
        self.closes_turns = bool(last)
        if first and last and first.group() not in self.stops:
            self.stands_for[first.group()] = last.group()
        self.closers = any_of(self.stops | ends)
        if last and not self.closers.search(after_first.partition("Q2?")[0]):
            self.ending = after_last.strip()
        while first and last and first.group() == last.group():
            after_first, after_last = after_first[first.end() :].lstrip(), after_last[last.end() :].lstrip()
            first, last = added.match(after_first), added.match(after_last)
            self.trailer = "" if after_first.startswith(after_last.strip()) else after_last.strip()

        # Some models also stop at the headers of turns, which end nothing here.
        prompted, bare = (self.render(chat, 1, prompt).partition("Q1?")[2] for prompt in (True, False))
        self.closers = any_of({stop for stop in self.stops if prompted.count(stop) <= bare.count(stop)} | ends)
        between = prompted[: shared_length(prompted, whole.partition("Q1?")[2])]
        between = between.removeprefix(bare) or between
        self.opener = re.sub(r"<[^<>]*\Z", "", self.closers.split(between)[-1].lstrip())  # Never half a token.

    def probe_call(self, special: list[str]) -> None:
        """A call may end in a token of its own, which the model's configs do not always list."""
        _, name, after = self.tried(QUESTION, CALL).rpartition("F1")
        end = next((token for token in special if after.rstrip().endswith(token)), None)
        if name and end and self.closes_turns and not self.closers.search(after):
            self.stops.add(end)
            self.closers = re.compile(f"{re.escape(end)}|{self.closers.pattern}")

    def render(self, chat: Chat, count: int, prompt: bool = False, **more: Any) -> str:
        messages = chat.messages[:count]
        if self.holds_results:
            messages = with_results_within(messages)
        if self.dumps_results:
            messages = [with_structure(turn) for turn in messages]
        if self.needs_parts or chat.keeps_parts:
            messages = [with_parts(turn, always=self.needs_parts) for turn in messages]
        if chat.blank is None:
            messages = [
                {**turn, "content": turn["content"] or None} if "tool_calls" in turn else turn for turn in messages
            ]
        given = {"messages": messages, "tools": chat.tools, "add_generation_prompt": prompt}
        return self.program.run({**self.variables, **(chat.options or {}), **given, **more})

    def without_trailer(self, text: str) -> str:
        return text[: text.rindex(self.trailer)] if self.trailer and text.rstrip().endswith(self.trailer) else text

    def ends_in_stop(self, text: str, span: Span) -> bool:
        return text.endswith(tuple(self.stops), *span)
