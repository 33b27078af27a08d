"""A model's own tokenizer."""

import json
from bisect import bisect_left
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from .errors import Refusal

IGNORED = -100

Span = tuple[int, int]  # Characters, the second one past the end.


class Tokenizer:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        try:
            self.hf: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:
            reason = " ".join(str(error).split())
            if "trust_remote_code" in reason:
                reason = "it needs code from the model's folder, which is never run; give rows of input_ids instead"
            raise Refusal(f"cannot load the tokenizer in {folder}: {reason}") from error
        if not self.hf.is_fast:
            raise Refusal(f"the tokenizer in {folder} cannot locate its tokens in the text; add its tokenizer.json")
        self.backend = self.hf.backend_tokenizer
        self.backend.no_truncation()  # Some tokenizer.json files were saved with these on.
        self.backend.no_padding()

        # What the tokenizer puts around a text. Most add no end token, without which a model never learns to stop.
        probe = self.backend.encode("a")
        inner = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [0]
        self.start: list[int] = probe.ids[: inner[0]]
        self.end: list[int] = probe.ids[inner[-1] + 1 :]
        if not self.end and self.hf.eos_token_id is not None:
            self.end = [self.hf.eos_token_id]

    def encode(self, text: str) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def encode_with_targets(self, text: str, spans: list[Span]) -> tuple[list[int], list[int]]:
        """Ids and labels. The text is tokenized whole, and a token is a target if it reaches into a span."""
        encoding = self.backend.encode(text, add_special_tokens=False)
        ids: list[int] = encoding.ids
        offsets: list[Span] = encoding.offsets
        labels = [IGNORED] * len(ids)
        for begin, end in spans:
            first, last = bisect_left(offsets, (begin, 0)), bisect_left(offsets, (end, 0))
            while begin < end and first > 0 and offsets[first - 1][1] > begin:
                first -= 1
            labels[first:last] = ids[first:last]
        return ids, labels

    def missing_start(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self.start)] == self.start else self.start

    def missing_end(self, ids: list[int]) -> list[int]:
        return [] if ids[-len(self.end) :] == self.end else self.end

    def encode_block(self, before: str, text: str, after: str) -> list[int]:
        """The ids of part of a file. Seeing its neighbours makes them the ids that the whole file would get."""
        # Whether a file ends in a line break is up to the editor that saved it.
        ids = self.between(before, text if after else text.rstrip("\n"), after)
        if not before:
            ids = self.missing_start(ids) + ids
        return ids if after else ids + self.missing_end(ids)

    def between(self, before: str, text: str, after: str) -> list[int]:
        encoding = self.backend.encode(before + text + after, add_special_tokens=False)
        offsets: list[Span] = encoding.offsets
        begin, end = len(before), len(before) + len(text)
        first = bisect_left(offsets, (begin, 0))
        last = bisect_left(offsets, (end, 0)) if after else len(offsets)
        # A token that spans an edge would repeat or lose text, so that neighbour is left out.
        if before and first > 0 and offsets[first - 1][1] > begin:
            return self.between("", text, after)
        if after and last > 0 and offsets[last - 1][1] > end:
            return self.between(before, text, "")
        return list(encoding.ids[first:last])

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
        ids = {"mask": self.hf.mask_token_id, "special": self.hf.all_special_ids, "start": self.start, "end": self.end}
        return ids | {"size": len(self.hf)}

    def added_tokens(self) -> list[str]:
        return [token.content for token in self.hf.added_tokens_decoder.values() if token.content.strip()]

    def stop_tokens(self) -> set[str]:
        """The tokens at which generation stops."""
        try:
            named = json.loads((self.folder / "generation_config.json").read_bytes())["eos_token_id"]
        except (OSError, ValueError, LookupError, TypeError):
            named = []
        ids = [*(named if isinstance(named, list) else [named]), self.hf.eos_token_id]
        added = self.hf.added_tokens_decoder
        return {added[i].content for i in ids if isinstance(i, int) and i in added}
