"""Turns a row of any known shape into ids and labels."""

from functools import cached_property

from . import messages
from .errors import BadRow, Notify, brief
from .messages import Json, string
from .template import Chat, Template
from .tokenizer import IGNORED, Span, Tokenizer

Encoded = tuple[list[int], list[int] | None]  # No labels for running text, where every token is a target.

HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}


class RowEncoder:
    def __init__(self, tokenizer: Tokenizer, notify: Notify) -> None:
        self.tokenizer = tokenizer
        self.notify = notify
        self.warned: set[str] = set()

    @cached_property
    def template(self) -> Template:
        if not self.tokenizer.hf.chat_template:
            raise BadRow(
                f"the row is a chat, but the model in {self.tokenizer.folder} has no chat template; use its "
                "instruction-tuned version, or put a chat_template.jinja in its folder"
            )
        return Template(self.tokenizer)

    def encode(self, row: Json) -> Encoded:
        # Structured keys come first, because many data sets carry a ready-made `text` beside them.
        row = messages.present(row)
        for key in ("messages", "conversations"):
            if key in row:
                return self.chat(row, messages.chat(row, key))
        if "prompt" in row and ("completion" in row or "response" in row):
            return self.completion(row)
        if "instruction" in row and ("output" in row or "response" in row or "text" not in row):
            return self.alpaca(row)
        if "prompt" in row and "text" not in row:
            return self.completion(row)
        ids = self.tokenizer.encode(string(row.get("text", ""), "text"))
        return (self.tokenizer.missing_start(ids) + ids + self.tokenizer.missing_end(ids) if ids else []), None

    def completion(self, row: Json) -> Encoded:
        key = messages.answer_key(row, "completion", "response")
        if isinstance(row["prompt"], list) or isinstance(row[key], list):
            prompt = [{**turn, "weight": 0} for turn in self.turns(row, "prompt", "user")]
            return self.chat(row, prompt + self.turns(row, key, "assistant"))
        question, answer = string(row["prompt"], "prompt"), string(row[key], key)
        return self.plain(question + answer, [(len(question), len(question) + len(answer))])

    @staticmethod
    def turns(row: Json, key: str, role: str) -> list[Json]:
        if isinstance(row[key], list):
            return messages.chat(row, key)
        return [{"role": role, "content": string(row[key], key)}]

    def alpaca(self, row: Json) -> Encoded:
        turns = messages.alpaca(row)
        if self.tokenizer.hf.chat_template:
            return self.chat(row, turns)
        text, spans = "", []
        for turn in messages.with_system(row, turns):
            text += ("\n\n" if text else "") + HEADINGS[turn["role"]] + turn["content"]
            if turn["role"] == "assistant":
                spans.append((len(text) - len(turn["content"]), len(text)))
        return self.plain(text, spans)

    def plain(self, text: str, spans: list[Span]) -> Encoded:
        ids, labels = self.tokenizer.encode_with_targets(text, spans)
        start, end = self.tokenizer.missing_start(ids), self.tokenizer.missing_end(ids)
        return start + ids + end, [IGNORED] * len(start) + labels + end

    def chat(self, row: Json, turns: list[Json]) -> Encoded:
        if not turns:
            return [], []
        options = messages.unpacked(row.get("chat_template_kwargs") or {})
        if not isinstance(options, dict):
            raise BadRow(f"chat_template_kwargs is {brief(options)}, but must be an object")
        tools = messages.objects(row.get("tools") or [], "tools")
        chat = Chat(messages.with_system(row, turns), tools or None, messages.present(options))
        self.check_support(chat)
        # The template writes the start token if the model wants one, so the tokenizer adds nothing.
        return self.tokenizer.encode_with_targets(*self.template.locate(chat))

    def check_support(self, chat: Chat) -> None:
        """A template passes over what it does not know without a word."""
        source = self.template.source(chat)
        used = {key for turn in chat.messages for key, value in turn.items() if value}
        if "tool_calls" in used and "tool_calls" not in source:
            raise BadRow(
                "the chat has tool calls, which the model's chat template would leave out; write them into the "
                "content, or use a model or a chat_template.jinja that supports tools"
            )
        for key in sorted(used & {"reasoning_content", "reasoning", "thinking"}) + ["tools"] * bool(chat.tools):
            if key not in source and key not in self.warned:
                self.warned.add(key)
                self.notify(f"warning: the model's chat template does not use `{key}`, so the rows are without it")
