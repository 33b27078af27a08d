"""Renders a chat with the model's template, and finds the assistant's turns in the result.

Few templates mark those turns, so they are found by rendering the chat up to each one. A turn runs from the end of the
generation prompt through the token that ends it, which is just what the model will be asked to write.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from .errors import BadRow, brief
from .messages import Json
from .tokenizer import Span, Tokenizer


@dataclass
class Chat:
    messages: list[Json]
    tools: list[Json] | None = None
    options: Json | None = None  # Further variables for the template, such as enable_thinking.


def shared_length(first: str, second: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def any_of(words: set[str] | list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")


def landmarks(turn: Json) -> list[str]:
    """Text that any template must write for this turn."""
    if "tool_calls" in turn:
        return [str(call["function"]["name"]) for call in turn["tool_calls"]]
    return [turn["content"].rpartition("</think>")[2].strip()[-20:].strip()]


class Template:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.hf = tokenizer.hf
        self.variables: Json = dict(self.hf.special_tokens_map)
        self.closers = any_of(tokenizer.stop_tokens())  # The tokens that end a turn.
        self.opener = ""  # The text that starts an assistant's turn.
        with suppress(BadRow):  # A template that rejects the probe may still take the user's chats.
            self.probe(tokenizer)

    def probe(self, tokenizer: Tokenizer) -> None:
        turns = {"Q1?": "user", "A1!": "assistant", "Q2?": "user", "A2!": "assistant"}
        chat = Chat([{"role": role, "content": text} for text, role in turns.items()])
        whole = self.render(chat, 4)
        after_answer = whole.partition("A1!")[2].lstrip()
        if closer := any_of(tokenizer.added_tokens()).match(after_answer):
            self.closers = any_of(tokenizer.stop_tokens() | {closer.group()})
        prompted = self.render(chat, 1, prompt=True).partition("Q1?")[2]
        between = prompted[: shared_length(prompted, whole.partition("Q1?")[2])]
        self.opener = self.closers.split(between)[-1].lstrip()

    def source(self, chat: Chat) -> str:
        try:
            return str(self.hf.get_chat_template(tools=chat.tools))
        except ValueError as error:
            raise BadRow("the model has several chat templates and no default; add a chat_template.jinja") from error

    def run(self, chat: Chat, count: int, **settings: Any) -> Any:
        """What apply_chat_template does, without looking up the special tokens again on each call."""
        variables = {**self.variables, **(chat.options or {}), **settings}
        tools: Any = chat.tools
        try:
            return render_jinja_template([chat.messages[:count]], tools, chat_template=self.source(chat), **variables)
        except Exception as error:
            raise BadRow(f"the model's chat template rejects this chat: {error}") from error

    def render(self, chat: Chat, count: int, prompt: bool = False) -> str:
        return str(self.run(chat, count, add_generation_prompt=prompt)[0][0])

    def locate(self, chat: Chat) -> tuple[str, list[Span]]:
        """The whole chat as text, and the spans of the assistant's turns but for those of weight 0."""
        text = self.render(chat, len(chat.messages))
        turns = [i for i, turn in enumerate(chat.messages) if turn["role"] == "assistant"]
        wanted = [i for i in turns if chat.messages[i].get("weight", 1)]
        marked = self.marked_spans(chat, text)
        if len(marked) == len(turns):
            return text, [span for i, span in zip(turns, marked, strict=True) if i in wanted]
        return text, [self.find_turn(chat, i, text) for i in wanted]

    def marked_spans(self, chat: Chat, text: str) -> list[Span]:
        if not re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source(chat)):
            return []
        spans = []
        for begin, end in self.run(chat, len(chat.messages), return_assistant_tokens_mask=True)[1][0]:
            # Some templates leave the end of the turn outside their marks.
            closer = self.closers.search(text, end)
            if closer and not text[end : closer.start()].strip() and not self.closers.search(text, begin, end):
                end = closer.end()
            spans.append((begin, end))
        return spans

    def find_turn(self, chat: Chat, index: int, text: str) -> Span:
        last = index + 1 == len(chat.messages)
        through = text if last else self.render(chat, index + 1)
        if index > 0:
            before = self.render(chat, index, prompt=True)
        else:  # Templates cannot render an empty chat.
            before = "".join(text.partition(self.opener)[:2]) if self.opener else ""

        span: Span | None
        if text.startswith(before) and text.startswith(through):
            ends = [closer.end() for closer in self.closers.finditer(text, len(before), len(through))]
            span = len(before), ends[-1] if ends else len(through)
        else:
            span = self.align(text, before, through if last else self.render(chat, index + 1, prompt=True))

        turn = chat.messages[index]
        if span is None or span[0] > span[1] or not all(part in text[span[0] : span[1]] for part in landmarks(turn)):
            raise BadRow(
                f"cannot find the turn with {brief(landmarks(turn)[0])} in what the chat template writes; put "
                "{% generation %} and {% endgeneration %} around such turns in the model's chat_template.jinja"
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
