"""Turns bytes into text."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from .errors import Refusal, one_line

NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def as_text(stream: io.BufferedReader) -> TextIO:
    """UTF-8, UTF-16 or UTF-32, with any line ends. Bad bytes are let through, for `checked` to name their line."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")


def checked(pieces: Iterable[str], name: object) -> Iterator[str]:
    line = 1
    try:
        for piece in pieces:
            if bad := NOT_TEXT.search(piece):
                line += piece.count("\n", 0, bad.start())
                byte = ord(bad.group()) & 0xFF
                remedy = ", for example with iconv -f WINDOWS-1252 -t UTF-8" if byte else ", without NUL bytes"
                raise Refusal(f"{name}:{line}: the byte {byte:#04x} is not UTF-8 text; save the file as UTF-8{remedy}")
            line += piece.count("\n")
            yield piece
    except UnicodeError as error:
        raise Refusal(f"{name}: a character is broken or cut short; save the file again, as UTF-8") from error


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as stream, as_text(stream) as text:
            return "".join(checked(text, path))
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror or one_line(error)}") from error
