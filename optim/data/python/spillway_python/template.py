"""Renders a chat with one template, and finds the assistant's turns in the result.

Few templates mark those turns, so they are found by rendering the chat up to each one. A turn runs from the end of the
generation prompt through the token that ends it, which is just what the model will be asked to write.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from .errors import BadRow, brief
from .messages import REASONING, is_target, split_reasoning
from .sandbox import GENERATION_MARKS, Program
from .tokenizer import Span, Tokenizer
from .values import Json

QUESTION = {"role": "user", "content": "Q1?"}
RESULT = {"role": "tool", "content": "T1."}
CALL = {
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


def shared_length(first: str, second: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def any_of(words: set[str] | list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def landmarks(turn: Json) -> list[str]:
    """Text that any template must write for this turn."""
    names = [str(call["function"]["name"]) for call in turn.get("tool_calls", ())]
    return [*names, split_reasoning(turn["content"])[1].strip()[-20:].strip()]


class Template:
    def __init__(self, source: str, tokenizer: Tokenizer, today: datetime) -> None:
        self.program = Program(source, today)
        self.variables: Json = {**tokenizer.named, "documents": None}
        self.has_think_tags = "</think>" in source or "</think>" in tokenizer.added_tokens()
        self.stops = tokenizer.stop_tokens()  # Those at which generation must stop.
        self.closers = any_of(self.stops)  # The tokens that end a turn.
        self.closes_turns = False  # Whether a token follows a chat's last answer.
        self.opener = ""  # The text that starts an assistant's turn.
        self.trailer = ""  # What follows the last turn only, and is no part of it.
        self.ending = ""  # What ends the last turn, if nothing ends the others.
        self.holds_reasoning = False  # Whether it writes reasoning that is given apart from the content.
        with suppress(BadRow):  # A template that rejects a probe may still take the user's chats.
            self.probe(any_of(tokenizer.added_tokens()))
        with suppress(BadRow):
            self.probe_reasoning()
        with suppress(BadRow):
            self.probe_call([token.content for token in tokenizer.added.values() if token.special])

    def probe(self, added: re.Pattern[str]) -> None:
        turns = {"Q1?": "user", "A1!": "assistant", "Q2?": "user", "A2!": "assistant"}
        chat = Chat([{"role": role, "content": text} for text, role in turns.items()])
        whole = self.render(chat, 4)
        after_first, after_last = (whole.partition(answer)[2].lstrip() for answer in ("A1!", "A2!"))
        first, last = added.match(after_first), added.match(after_last)
        ends = {token.group() for token in (first, last) if token}
        self.stops |= {end.group()} if (end := last or first) else set()
        self.closes_turns = bool(last)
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

    def probe_reasoning(self) -> None:
        answer = {"role": "assistant", "content": "A1!", **dict.fromkeys(REASONING, "R1.")}
        self.holds_reasoning = "R1." in self.render(Chat([QUESTION, answer]), 2)

    def probe_call(self, special: list[str]) -> None:
        """A call may end in a token of its own, which the model's configs do not always list."""
        _, name, after = self.render(Chat([QUESTION, CALL]), 2).rpartition("F1")
        end = next((token for token in special if after.rstrip().endswith(token)), None)
        if name and end and self.closes_turns and not self.closers.search(after):
            self.stops.add(end)
            self.closers = re.compile(f"{re.escape(end)}|{self.closers.pattern}")

    def render(self, chat: Chat, count: int, prompt: bool = False, **more: Any) -> str:
        messages = chat.messages[:count]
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

    def missing_stop(self, chat: Chat, last: int) -> str:
        """For an answer that the template leaves open: the stop token with which it would go on, or the end token."""
        turns = chat.messages[: last + 1]
        with suppress(BadRow):
            longer = replace(chat, messages=[*turns, RESULT if "tool_calls" in turns[last] else QUESTION])
            text = self.render(longer, last + 2)
            span = self.find_turn(longer, last, text)
            if stop := max((stop for stop in self.stops if text.endswith(stop, *span)), key=len, default=None):
                return stop
        return str(self.variables.get("eos_token") or min(self.stops, default=""))

    def as_written(self, chat: Chat, count: int, prompt: bool) -> Chat:
        """Without the thoughts that the template drops, since it may write those as turns of their own until then."""
        whole = None
        for i, turn in enumerate(chat.messages[: count - 1]):
            if turn["role"] != "assistant":
                continue
            plain = {key: value for key, value in turn.items() if key not in REASONING}
            plain |= {"content": ""} if "tool_calls" in turn else {}
            if plain != turn:
                whole = whole or self.render(chat, count, prompt)
                shorter = replace(chat, messages=[*chat.messages[:i], plain, *chat.messages[i + 1 :]])
                with suppress(BadRow):
                    chat = shorter if self.render(shorter, count, prompt) == whole else chat
        return chat

    def spans(self, chat: Chat, text: str, count: int, prompt: bool = False) -> list[Span]:
        """Of the targets among the first `count` messages, in a text that starts with what those render as."""
        turns = [i for i in range(count) if chat.messages[i]["role"] == "assistant"]
        marked = self.marked_spans(chat, text, count, prompt)
        if len(marked) == len(turns):
            return [span for i, span in zip(turns, marked, strict=True) if is_target(chat.messages[i])]
        chat = self.as_written(chat, count, prompt)
        return [self.find_turn(chat, i, text) for i in turns if is_target(chat.messages[i])]

    def marked_spans(self, chat: Chat, text: str, count: int, prompt: bool) -> list[Span]:
        if not self.program.has_marks:
            return []
        pieces = any_of(list(GENERATION_MARKS.values())).split(self.render(chat, count, prompt, **GENERATION_MARKS))
        if not text.startswith("".join(pieces)):
            return []
        spans, end = [], 0
        for outside, inside in zip(pieces[::2], pieces[1::2], strict=False):
            begin = end + len(outside)
            end = closed = begin + len(inside)
            # Some templates have the header inside their marks, or leave the end of the turn outside.
            header = text.find(self.opener, max(0, begin - len(self.opener)), begin + len(self.opener))
            if self.opener and header >= 0:
                begin = header + len(self.opener)
            closers = [closer.end() for closer in self.closers.finditer(text, begin, end)]
            if closers and not text[closers[-1] : end].strip():
                closed = closers[-1]
            elif not closers and (closer := self.closers.search(text, end)) and not text[end : closer.start()].strip():
                closed = closer.end()
            spans.append((begin, closed))
        return spans

    def find_turn(self, chat: Chat, index: int, text: str) -> Span:
        last = index + 1 == len(chat.messages)
        through = self.without_trailer(text if last else self.render(chat, index + 1))
        if not last and self.ending and through.rstrip().endswith(self.ending):
            through = through[: through.rindex(self.ending)]
        if index > 0:
            before = self.render(chat, index, prompt=True)
        else:  # Templates cannot render an empty chat.
            before = "".join(text.partition(self.opener)[:2]) if self.opener else ""

        span: Span | None
        if text.startswith(before) and text.startswith(through):
            ends = [closer.end() for closer in self.closers.finditer(text, len(before), len(through))]
            span = len(before), ends[-1] if ends else len(through)
            # A model that has no token for the end of a turn stops by writing the next one's header.
            if not ends and (header := any_of(self.stops).match(text, len(through))):
                span = len(before), header.end()
        else:
            span = self.align(text, before, through if last else self.render(chat, index + 1, prompt=True))
            # A turn that no token ends must not run on into the next message.
            if span and span[0] < len(through) < span[1] and text.startswith(through):
                header = any_of(self.stops).match(text, len(through))
                span = span[0], header.end() if header else len(through)

        turn = chat.messages[index]
        following = "" if last else chat.messages[index + 1]["content"].strip()
        if span and following and text.find(following, *span) >= 0 and following not in through:
            span = None
        if span is None or span[0] > span[1] or any(text.find(part, *span) < 0 for part in landmarks(turn)):
            raise BadRow(
                f"cannot find the turn with {brief(landmarks(turn)[0])} in what the chat template writes; give "
                "--chat-template a copy of it with {% generation %} and {% endgeneration %} around such turns"
            )
        return span

    def align(self, text: str, before: str, through: str) -> Span | None:
        """For templates that write a turn differently once others follow: many drop old reasoning, or move the system
        prompt to the last question. The number of turn ends stays the same, so it shows where this turn lies."""
        ends, ends_before, ends_through = (
            [0, *(closer.end() for closer in self.closers.finditer(part))] for part in (text, before, through)
        )
        if not len(ends_before) <= len(ends_through) <= len(ends):
            return None
        begin, end = ends[len(ends_before) - 1], ends[len(ends_through) - 1]
        if len(ends_before) == len(ends_through):  # Only the next turn's header ends this one.
            end = [*ends, len(text)][len(ends_through)]
        prompt = before[ends_before[-1] :]
        if self.opener and not text.startswith(prompt, begin):
            while self.opener in prompt:
                prompt = prompt.partition(self.opener)[2]
                found = text.find(self.opener, begin, end)
                if found < 0:
                    return None
                begin = found + len(self.opener)
        if text.startswith(prompt, begin):
            return begin + len(prompt), end
        # What is left of the prompt may be a "<think>" that the finished chat lacks, but never a question.
        return (begin, end) if self.opener and text.endswith(self.opener, 0, begin) else None
