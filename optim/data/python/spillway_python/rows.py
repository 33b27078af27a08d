"""Turns a row of any known shape into ids and labels. `RowEncoder` is the entry point, also for use in process."""

import datetime
import os
from array import array
from enum import IntFlag
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from . import messages, pairs, tools
from .errors import BadRow, Refusal, brief
from .rendering import render
from .template import Chat, Template
from .text import read_text
from .tokenizer import IGNORED, Ids, Span, Tokenizer
from .tokenizer_files import chat_templates
from .values import Json, first_key, is_off, present, string, unpacked

HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
VERDICTS = ("label", "kto_tag", "desirable", "correct", "is_correct")
BAD = ("false", "bad", "rejected", "undesirable", "incorrect", "wrong")
ANSWERS = ("completion", "response", "output")


class Kind(IntFlag):
    """The flags of a record in a token file."""

    PLAIN = 0
    TEXT = 2  # Running text, which may be cut anywhere.
    CHAT = 4
    ENDS_TURN = 8  # The last target is a token at which generation must stop.
    OTHER_STOPS = 64  # Every run of targets ends in such a token, and not all in the same.


class Encoded(NamedTuple):
    """Labels line up with the ids, and are -100 where there is no target."""

    ids: Ids
    labels: Ids
    kind: Kind = Kind.PLAIN


def without_targets(ids: Ids) -> Encoded:
    return Encoded(ids, array("i", [IGNORED]) * len(ids))


def ends_of_targets(labels: Ids) -> list[int]:
    """The last place of each run of targets."""
    return [i for i, (label, after) in enumerate(pairwise([*labels, IGNORED])) if after == IGNORED != label]


def is_switched_off(row: Json) -> bool:
    """A loss of 0 may be a measurement."""
    return str(row.get("loss")).strip().lower() == "false" or any(is_off(row.get(key)) for key in ("train", "weight"))


def is_called_bad(row: Json) -> bool:
    if is_switched_off(row):
        return True
    for key in VERDICTS:
        if key in row and str(row[key]).strip().lower() in BAD:
            return True
        if key in row and is_off(row[key]):
            raise BadRow(
                f"the row has `{key}`: {brief(row[key])}, which may mean that its answer is bad; write false if it "
                "does, and rename the key if not"
            )
    return False


class RowEncoder:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        template_file: str | os.PathLike[str] | None = None,
        date: str | None = None,
    ) -> None:
        """`template_file` takes the place of the model's templates, and `date`, as YYYY-MM-DD, that of today."""
        self.tokenizer = Tokenizer(Path(folder))
        self.template_file = template_file
        try:
            day = datetime.date.fromisoformat(date) if date else datetime.date.today()
        except ValueError as error:
            raise Refusal(f"the template's date is {brief(date)}, but must be written like 2025-01-31") from error
        self.today = datetime.datetime.combine(day, datetime.time())
        self.templates: dict[str, Template] = {}

    def encode(self, row: Json) -> Encoded:
        """A row that is not to be trained on has no target. Raises `Refusal` for one that cannot be read."""
        given, row = row, present(row)
        messages.refuse_media(row, "the row")
        answer = next((key for key in ANSWERS if key in row), None)
        # Structured keys come first, because many data sets carry a ready-made `text` beside them.
        key = next((key for key in ("messages", "conversations") if key in row), None)
        turns = messages.chat(row, key) if key else []
        if answer and turns and turns[-1]["role"] != "assistant":  # The chat is only the prompt.
            turns = messages.as_context(turns) + messages.text_or_chat(row, answer, "assistant")
        if pairs.is_pair(row):
            is_answered = turns[-1]["role"] == "assistant" if turns else answer or "text" in row
            if not is_answered:
                raise BadRow("the row has a chosen and a rejected answer; train on such pairs with --loss dpo")
        if key:
            return self.unless_bad(row, self.chat(row, turns), turns[-1]["content"] if turns else None)
        if "prompt" in row and ("completion" in row or "response" in row):
            return self.unless_bad(row, self.completion(row), row.get("completion", row.get("response")))
        if "instruction" in row and (answer or "text" not in row):
            return self.unless_bad(row, self.alpaca(row, messages.alpaca(row)), row.get("output", row.get("response")))
        if "prompt" in row and "text" not in row:
            return self.completion(row)
        if "text" not in given:
            raise BadRow(f"the row has the keys {brief(list(row))}, but needs text, messages, prompt or instruction")
        ids = self.tokenizer.encode(string(row.get("text", ""), "text"))
        ids = self.tokenizer.missing_start(ids) + ids + self.tokenizer.missing_end(ids) if ids else ids
        return without_targets(ids) if is_switched_off(row) else Encoded(ids, ids, Kind.TEXT)

    def encode_pair(self, row: Json) -> tuple[Encoded, Encoded]:
        """The chosen side and the rejected one, each with the prompt, and with targets only in what follows that."""
        row = present(row)
        messages.refuse_media(row, "the row")
        for side in pairs.SIDES:
            first_key(row, side)
        if pairs.is_plain(row):
            prompt, *answers = pairs.texts(row)
            chosen, rejected = (self.plain(prompt + one, [(len(prompt), len(prompt + one))]) for one in answers)
        else:
            is_alpaca = not any(
                isinstance(row.get(key), list | dict) for key in ("prompt", "conversations", *pairs.SIDES)
            )
            encode = self.alpaca if is_alpaca and "messages" not in row else self.chat
            chosen, rejected = (encode(row, turns) for turns in pairs.chats(row))
        return chosen, rejected

    @staticmethod
    def unless_bad(row: Json, encoded: Encoded, answer: object) -> Encoded:
        def is_answer(side: str) -> bool:
            last = messages.text_or_chat(row, side, "assistant")[-1:]
            return row[side] == answer or [turn["content"] for turn in last] == [answer]

        if is_called_bad(row) or (pairs.is_pair(row) and is_answer("rejected") and not is_answer("chosen")):
            return without_targets(encoded.ids)
        return encoded

    def completion(self, row: Json) -> Encoded:
        key = first_key(row, "completion", "response")
        if isinstance(row["prompt"], list) or isinstance(row[key], list):
            prompt = messages.as_context(messages.text_or_chat(row, "prompt", "user"))
            return self.chat(row, prompt + messages.text_or_chat(row, key, "assistant"))
        question, answer = string(row["prompt"], "prompt"), string(row[key], key)
        if messages.has_setting(row):
            asked = messages.as_context(messages.alpaca_question(row, ("prompt",)))
            return self.alpaca(row, [*asked, {"role": "assistant", "content": answer}])
        return self.plain(question + answer, [(len(question), len(question) + len(answer))])

    def alpaca(self, row: Json, turns: list[Json]) -> Encoded:
        if self.sources or tools.definitions(row):
            return self.chat(row, turns)
        text, spans = "", []
        for turn in messages.with_system(row, turns):
            text += ("\n\n" if text else "") + HEADINGS[turn["role"]] + turn["content"]
            if messages.is_target(turn):
                spans.append((len(text) - len(turn["content"]), len(text)))
        return self.plain(text, spans)

    def plain(self, text: str, spans: list[Span]) -> Encoded:
        ids, labels = self.tokenizer.encode_with_targets(text, spans)
        start, end = self.tokenizer.missing_start(ids), self.tokenizer.missing_end(ids)
        return Encoded(start + ids + end, array("i", [IGNORED]) * len(start) + labels + end)

    @cached_property
    def sources(self) -> dict[str, str]:
        if self.template_file:
            return {"default": read_text(Path(self.template_file))}
        return chat_templates(self.tokenizer.folder)

    def template(self, has_tools: bool) -> Template:
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise BadRow(
                f"the row is a chat, but the model has no {'default ' * bool(self.sources)}chat template; use its "
                "instruction-tuned version, or give one with --chat-template"
            )
        if name not in self.templates:
            self.templates[name] = Template(self.sources[name], self.tokenizer, self.today)
        return self.templates[name]

    def chat(self, row: Json, turns: list[Json]) -> Encoded:
        if not turns:
            return Encoded(array("i"), array("i"))
        options = unpacked(row.get("chat_template_kwargs") or {})
        if not isinstance(options, dict):
            raise BadRow(f"chat_template_kwargs is {brief(options)}, but must be an object")
        defined = tools.definitions(row) or tools.definitions(options)
        template = self.template(bool(defined))
        text, spans = render(template, Chat(messages.with_system(row, turns), defined or None, present(options)))
        ends_turn = Kind.ENDS_TURN if spans and template.ends_in_stop(text, spans[-1]) else Kind.PLAIN
        # The template writes the start token if the model wants one, so the tokenizer adds nothing.
        ids, labels = self.tokenizer.encode_with_targets(text, spans)
        id_of = self.tokenizer.backend.token_to_id
        ends = ends_of_targets(labels) if len(spans) > 1 else []
        # A model that learned to end answers as the history shows them would not stop.
        written = {id_of(shown): id_of(stop) for shown, stop in template.stands_for.items()}
        for i in ends:
            labels[i] = written.get(labels[i], labels[i])
        stops = {labels[i] for i in ends}
        others = Kind.OTHER_STOPS if len(stops) > 1 and stops <= set(map(id_of, template.stops)) else Kind.PLAIN
        return Encoded(ids, labels, Kind.CHAT | ends_turn | others)
