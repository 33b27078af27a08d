"""Answers the program's requests, over the socket that is standard input.

A request is a line "<name> <bytes>" and then that many bytes, in which NUL parts the fields:

    versions  nothing                          -> the interpreter and its packages, as a line of text
    download  weights or configs; a revision   -> the model's folder
    files     a folder or hub name; train or evaluate; its split, config and revision
                                               -> the paths of its shards, each followed by NUL
    text      a path                           -> all of a small file, as UTF-8
    open      a path                           -> rows or text, for what the file holds
    more      nothing                          -> an int64, how far the file is read; its next part as UTF-8, if any
    load      nothing                          -> the model's folder, once its tokenizer is ready
    rows      a file's name; [[line, row],...] -> int32s: line, flags, length, ids, labels; for each row
    pairs     the same                         -> the same, for each row's chosen side and its rejected one
    block     text before; text; text after    -> int32s: the ids of one block of a text file
    decode    JSON [ids, ends]                 -> the text up to each end, each followed by the byte 0xff
    specials  nothing                          -> JSON: the mask token, the special tokens, a text's frame
    track     as track.py describes            -> nothing

A reply is a letter (A for the answer, N for a note before it, R for a refusal), a uint32 size, and that many bytes.
Every run waits for this process to start, so each request imports only what it needs.
"""

import json
import os
import select
import struct
import sys
import threading
from array import array
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from .errors import Notify, Refusal, require

if TYPE_CHECKING:
    from .rows import RowEncoder
    from .track import Tracking

PACKAGES = ("transformers", "tokenizers", "huggingface_hub", "jinja2")
CHOSEN, REJECTED = 16, 32  # Flags of a record in a token file.


class Service:
    def __init__(self, model: str, template_file: str, date: str, notify: Notify) -> None:
        self.model = model
        self.template_file = template_file
        self.date = date
        self.notify = notify

    @cached_property
    def encoder(self) -> "RowEncoder":
        require("tokenizers", "jinja2")
        from .rows import RowEncoder

        return RowEncoder(self.model, self.template_file, self.date)

    def versions(self) -> bytes:
        require(*PACKAGES)
        from importlib.metadata import version

        return os.fsencode(f"{sys.executable} ({', '.join(f'{name} {version(name)}' for name in PACKAGES)})")

    def download(self, what: bytes, revision: bytes) -> bytes:
        require("huggingface_hub")
        from .hub import download

        return os.fsencode(download(self.model, os.fsdecode(revision) or None, what == b"weights", self.notify))

    def files(self, name: bytes, purpose: bytes, *chosen: bytes) -> bytes:
        from .shards import Choice, files_of

        split, config, revision = (os.fsdecode(value) or None for value in chosen)
        paths = files_of(Choice(os.fsdecode(name), purpose == b"evaluate", split, config, revision), self.notify)
        return b"".join(os.fsencode(path) + b"\0" for path in paths)

    def text(self, path: bytes) -> bytes:
        from .text import read_text

        return read_text(Path(os.fsdecode(path))).encode()

    def open(self, path: bytes) -> bytes:
        from .files import DataFile

        self.file = DataFile(Path(os.fsdecode(path)), self.notify)
        return b"rows" if self.file.has_rows else b"text"

    def more(self) -> bytes:
        text = self.file.more()
        return struct.pack("<q", self.file.position()) + text.encode()

    def load(self) -> bytes:
        return os.fsencode(self.encoder.tokenizer.folder)

    def records(self, name: bytes, rows: bytes, are_pairs: bool) -> bytes:
        encoder, words = self.encoder, array("i")
        for line, row in json.loads(rows):
            try:
                if are_pairs:
                    records = list(zip(encoder.encode_pair(row), (CHOSEN, REJECTED), strict=True))
                else:
                    records = [(encoder.encode(row), 0)]
            except Refusal as error:
                raise Refusal(f"{os.fsdecode(name)}:{line}: {error}") from error
            for (ids, labels, kind), side in records:
                words.extend((min(line, 2**31 - 1), kind | side, len(ids)))
                words.extend(ids)
                words.extend(labels)
        return words.tobytes()

    def rows(self, name: bytes, rows: bytes) -> bytes:
        return self.records(name, rows, are_pairs=False)

    def pairs(self, name: bytes, rows: bytes) -> bytes:
        return self.records(name, rows, are_pairs=True)

    def block(self, *texts: bytes) -> bytes:
        return self.encoder.tokenizer.encode_block(*(text.decode() for text in texts)).tobytes()

    def decode(self, row: bytes) -> bytes:
        return b"".join(text.encode() + b"\xff" for text in self.encoder.tokenizer.decode_stretches(*json.loads(row)))

    def specials(self) -> bytes:
        return json.dumps(self.encoder.tokenizer.specials()).encode()

    @cached_property
    def tracking(self) -> "Tracking":
        from .track import Tracking

        return Tracking(self.notify)

    def track(self, request: bytes, payload: bytes) -> bytes:
        self.tracking.answer(request.decode(), payload)
        return b""


def end_with_program(socket: int) -> None:
    """However the program ends, its end of the socket closes."""
    watch = select.poll()
    watch.register(socket, select.POLLRDHUP)
    watch.poll()
    os._exit(0)


def serve(requests: BinaryIO, model: str, template_file: str, date: str) -> None:
    threading.Thread(target=end_with_program, args=(requests.fileno(),), daemon=True).start()
    # Hugging Face's packages import PyTorch wherever they find it, which costs seconds and is never needed here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    # The program starts a process a core.
    os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1", USE_TORCH="0")
    writing = threading.Lock()  # Downloads report from several threads.

    with open(requests.fileno(), "wb", closefd=False) as replies:

        def reply(kind: bytes, payload: bytes) -> None:
            with writing:
                replies.write(kind + struct.pack("<I", len(payload)))
                replies.write(payload)
                replies.flush()

        service = Service(model, template_file, date, lambda note: reply(b"N", note.encode(errors="replace")))
        while header := requests.readline().decode().split():
            size = int(header[1])
            fields = requests.read(size).split(b"\0") if size else []
            try:
                reply(b"A", getattr(service, header[0])(*fields))
            except Refusal as error:
                reply(b"R", str(error).encode(errors="replace"))
