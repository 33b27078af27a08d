"""A model's own tokenizer."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from . import tokenizer_files
from .errors import BadRow, Refusal, one_line

IGNORED = -100
# Tokenizing takes some hundreds of bytes a character, so a long text goes a window at a time.
WINDOW = 1 << 16
CONTEXT = 1 << 11

Ids: TypeAlias = "array[int]"
Span = tuple[int, int]  # Characters, the second one past the end.


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.backend, self.named = tokenizer_files.load(folder)
        self.added = self.backend.get_added_tokens_decoder()
        # These take in the white space after them, which does not make a header part of the answer.
        self.greedy = {i for i, token in self.added.items() if token.rstrip and token.content.strip()}

        # What the tokenizer puts around a text. Most add no end token, without which a model never learns to stop.
        probe = self.backend.encode("a")
        inner = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [0]
        self.start = array("i", probe.ids[: inner[0]])
        self.end = array("i", probe.ids[inner[-1] + 1 :])
        if not self.end and (end := self.id_of("eos_token")) is not None:
            self.end.append(end)

    def id_of(self, name: str) -> int | None:
        return self.backend.token_to_id(self.named[name]) if name in self.named else None

    def tokenize(self, text: str) -> Any:
        try:
            return self.backend.encode(text, add_special_tokens=False)
        except Exception as error:
            reason = "it has half of a surrogate pair" if re.search("[\ud800-\udfff]", text) else one_line(error)
            raise BadRow(f"the text cannot be tokenized: {reason}; mend or remove it") from error

    def windows(self, text: str) -> Iterator[tuple[list[int], list[Span], int]]:
        """The ids of the whole text in pieces, with their offsets and the place in the text that those count from.

        Each window sees the text on both sides, from the start of a token on, and ends where a token starts."""
        origin = begin = 0
        while begin < len(text):
            stop = begin + WINDOW + CONTEXT
            encoding = self.tokenize(text[origin:stop])
            offsets: list[Span] = encoding.offsets
            first = bisect_left(offsets, (begin - origin, 0))
            if first > 0 and offsets[first - 1][1] > begin - origin:  # A token that spans the edge would repeat text.
                origin = begin
                continue
            last = min(bisect_left(offsets, (begin + WINDOW - origin, 0)), len(offsets) - 1)
            while last > first and max(offsets[last - 1][0] + 1, offsets[last - 1][1]) > offsets[last][0]:
                last -= 1  # The tokens of one character stay together.
            if stop >= len(text) or last <= first:
                yield encoding.ids[first:], offsets[first:], origin
                origin = begin = stop
            else:
                yield encoding.ids[first:last], offsets[first:last], origin
                begin = origin + offsets[last][0]
                origin += offsets[bisect_left(offsets, (offsets[last][0] - CONTEXT, 0))][0]

    def encode(self, text: str) -> Ids:
        if len(text) <= WINDOW:
            return array("i", self.tokenize(text).ids)
        return self.encode_with_targets(text, [])[0]

    def encode_with_targets(self, text: str, spans: list[Span]) -> tuple[Ids, Ids]:
        """Ids and labels. The text is tokenized whole, and a token is a target if it reaches into a span."""
        all_ids, all_labels = array("i"), array("i")
        for ids, offsets, origin in self.windows(text):
            labels = [IGNORED] * len(ids)
            for begin, end in ((begin - origin, end - origin) for begin, end in spans):
                first, last = bisect_left(offsets, (begin, 0)), bisect_left(offsets, (end, 0))
                while begin < end and first > 0 and offsets[first - 1][1] > begin:
                    if (
                        ids[first - 1] in self.greedy
                        and text[origin + begin : origin + offsets[first - 1][1]].isspace()
                    ):
                        break
                    first -= 1
                labels[first:last] = ids[first:last]
            all_ids.fromlist(ids)
            all_labels.fromlist(labels)
        return all_ids, all_labels

    def missing_start(self, ids: Ids) -> Ids:
        return array("i") if ids[: len(self.start)] == self.start else self.start

    def missing_end(self, ids: Ids) -> Ids:
        return array("i") if ids[-len(self.end) :] == self.end else self.end

    def encode_block(self, before: str, text: str, after: str) -> Ids:
        """The ids of part of a file. Seeing its neighbours makes them the ids that the whole file would get."""
        # Whether a file ends in a line break is up to the editor that saved it.
        ids = self.between(before, text if after else text.rstrip("\n"), after)
        if not before:
            ids = self.missing_start(ids) + ids
        return ids if after else ids + self.missing_end(ids)

    def between(self, before: str, text: str, after: str) -> Ids:
        encoding = self.tokenize(before + text + after)
        offsets: list[Span] = encoding.offsets
        begin, end = len(before), len(before) + len(text)
        first = bisect_left(offsets, (begin, 0))
        last = bisect_left(offsets, (end, 0)) if after else len(offsets)
        # A token that spans an edge would repeat or lose text, so that neighbour is left out.
        if before and first > 0 and offsets[first - 1][1] > begin:
            return self.between("", text, after)
        if after and last > 0 and offsets[last - 1][1] > end:
            return self.between(before, text, "")
        return array("i", encoding.ids[first:last])

    def decode_stretches(self, ids: list[int], ends: list[int]) -> list[str]:
        """Each stretch is decoded behind the ones before it, since decoders drop the space that starts a text."""
        texts, done = [], 0
        for end in ends:
            text = self.backend.decode(ids[:end], skip_special_tokens=False)
            if end < len(ids):
                text = text.rstrip("\ufffd")  # Half a character shows with its other half.
            texts.append(text[done:])
            done = max(done, len(text))
        return texts

    def specials(self) -> dict[str, Any]:
        """What masking needs to know."""
        named = [token for value in self.named.values() for token in (value if isinstance(value, list) else [value])]
        return {
            "mask": self.id_of("mask_token"),
            "special": sorted({self.backend.token_to_id(token) for token in named} - {None}),
            "start": list(self.start),
            "end": list(self.end),
            "size": self.backend.get_vocab_size(),
        }

    def added_tokens(self) -> list[str]:
        return [token.content for token in self.added.values() if token.content.strip()]

    def stop_tokens(self) -> set[str]:
        """The tokens at which generation stops."""
        named = None
        with suppress(Refusal):
            named = tokenizer_files.stop_ids(self.folder)
        ids = [*(named if isinstance(named, list) else [named]), self.id_of("eos_token")]
        return {self.added[i].content for i in ids if isinstance(i, int) and i in self.added}
