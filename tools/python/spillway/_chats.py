"""Turns rows into Datums, with the code that `spillway data` runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from spillway_python import errors
from spillway_python.rows import Encoded, Kind, RowEncoder, ends_of_targets
from spillway_python.tokenizer import IGNORED

from ._native import Refusal
from .datum import Datum

Row = Mapping[str, Any]


class Encoder:
    def __init__(self, model_folder: str, template_file: str, notify: Callable[[str], object] | None) -> None:
        self._notify = notify
        try:
            self._encoder = RowEncoder(model_folder, template_file)
        except errors.Refusal as error:
            raise Refusal(str(error)) from None

    def datums(self, rows: Iterable[Row], seq_len: int) -> list[Datum]:
        data, truncated = [], []
        for index, (ids, labels, _) in enumerate(self._encode(rows)):
            if len(ids) < 2:
                raise Refusal(f"row {index} has no token that follows another; leave it out")
            if len(ids) > seq_len:
                truncated.append(index)
            tokens, is_target = np.array(ids[:seq_len], np.int32), np.array(labels[1:seq_len]) != IGNORED
            data.append(Datum(tokens[:-1], tokens[1:].copy(), is_target.astype(np.float32)))
        idle = [index for index, datum in enumerate(data) if not np.any(datum.weights)]
        for which, what in (
            (truncated, f"truncated to {seq_len} tokens; to keep them whole, raise seq_len"),
            (idle, "without a target, so that all their weights are 0"),
        ):
            if which:
                self._tell(f"warning: {len(which)} of {len(data)} rows, first row {which[0]}, are {what}")
        return data

    def chat_tokens(self, rows: Iterable[Row]) -> tuple[list[int], list[int]]:
        """The tokens with which answers end, and all of the template's own that occur."""
        ends, used = set[int](), set[int]()
        for ids, labels, kind in self._encode(rows):
            last = next((label for label in reversed(labels) if label != IGNORED), None)
            if Kind.CHAT in kind and last is not None:
                used.update(ids)
                ends.update([last] if Kind.ENDS_TURN in kind else [])
                if Kind.OTHER_STOPS in kind:
                    ends.update(labels[i] for i in ends_of_targets(labels))
        added = {number for number, token in self._encoder.tokenizer.added.items() if token.content.strip()}
        return sorted(ends), sorted(ends | (used & added))

    def _encode(self, rows: Iterable[Row]) -> Iterator[Encoded]:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise Refusal(
                    f'row {index} is a {type(row).__name__}; give a list of dicts such as {{"messages": [...]}}'
                )
            try:
                yield self._encoder.encode(dict(row))
            except errors.Refusal as error:
                raise Refusal(f"row {index}: {error}") from None

    def _tell(self, line: str) -> None:
        if self._notify is not None:
            self._notify(line)
