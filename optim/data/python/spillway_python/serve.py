"""Answers the program's requests, over the socket that is standard input.

A request is a line "<name> <bytes>" and then that many bytes:

    versions  nothing                              -> the interpreter and its packages, as a line of text
    load      nothing                              -> nothing, once the tokenizer is ready
    rows      JSON [[line, row], ...]              -> int32s: line, is text, length, ids, labels; for each row
    block     text before, NUL, text, NUL, after   -> int32s: the ids of one block of a text file
    decode    JSON [ids, ends]                     -> the text up to each end, each followed by the byte 0xff
    specials  nothing                              -> JSON: the mask token, the special tokens, a text's frame
    download  weights or configs, space, revision  -> the model's folder

A reply is a letter (A for the answer, N for a note before it, R for a refusal), a uint32 size, and that many bytes.
"""

import importlib.metadata
import importlib.util
import json
import os
import struct
import sys
import threading
from array import array
from functools import cached_property
from typing import TYPE_CHECKING, BinaryIO

from .errors import BadRow, Notify, Refusal

if TYPE_CHECKING:
    from .rows import RowEncoder

PACKAGES = ("transformers", "tokenizers", "huggingface_hub", "jinja2")


def require(*packages: str) -> None:
    remedy = (
        f"run `{sys.executable} -m pip install 'transformers>=5' jinja2`, or set SPILLWAY_PYTHON to a Python that has "
        "those (PyTorch is not needed)"
    )
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise Refusal(f"{sys.executable} lacks {', '.join(missing)}; {remedy}")


class Service:
    def __init__(self, model: str, data_name: str, notify: Notify) -> None:
        self.model = model
        self.data_name = data_name
        self.notify = notify

    @cached_property
    def encoder(self) -> "RowEncoder":
        require(*PACKAGES)
        from .rows import RowEncoder
        from .tokenizer import Tokenizer

        return RowEncoder(Tokenizer(self.model), self.notify)

    def answer(self, request: str, payload: bytes) -> bytes:
        if request == "versions":
            require(*PACKAGES)
            versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
            return os.fsencode(f"{sys.executable} ({versions})")
        if request == "download":
            require("huggingface_hub")
            from .hub import download

            what, _, revision = os.fsdecode(payload).partition(" ")
            return os.fsencode(download(self.model, revision or None, what == "weights", self.notify))
        tokenizer = self.encoder.tokenizer
        if request == "rows":
            return self.rows(payload)
        if request == "block":
            return array("i", tokenizer.encode_block(*payload.decode().split("\0"))).tobytes()
        if request == "decode":
            return b"".join(text.encode() + b"\xff" for text in tokenizer.decode_stretches(*json.loads(payload)))
        if request == "specials":
            return json.dumps(tokenizer.specials()).encode()
        return b""

    def rows(self, payload: bytes) -> bytes:
        words = array("i")
        for line, row in json.loads(payload):
            try:
                ids, labels = self.encoder.encode(row)
            except BadRow as error:
                raise Refusal(f"{self.data_name}:{line}: {error}") from error
            words.extend((line, labels is None, len(ids), *ids, *(ids if labels is None else labels)))
        return words.tobytes()


def serve(requests: BinaryIO, model: str, data_name: str) -> None:
    # transformers imports PyTorch wherever it finds it, which costs seconds and which tokenizers never need.
    sys.modules["torch"] = None  # type: ignore[assignment]
    # The program starts a process a core.
    os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1")
    writing = threading.Lock()  # Downloads report from several threads.

    with open(requests.fileno(), "wb", closefd=False) as replies:

        def reply(kind: bytes, payload: bytes) -> None:
            with writing:
                replies.write(kind + struct.pack("<I", len(payload)) + payload)
                replies.flush()

        service = Service(model, data_name, lambda note: reply(b"N", note.encode(errors="replace")))
        while header := requests.readline().decode().split():
            payload = requests.read(int(header[1]))
            try:
                reply(b"A", service.answer(header[0], payload))
            except Refusal as error:
                reply(b"R", str(error).encode(errors="replace"))
