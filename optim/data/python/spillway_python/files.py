"""Reads any data file as UTF-8: JSON rows, each on the line that messages should name, or plain text."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import tables
from .errors import Notify, Refusal, one_line, require
from .text import as_text, checked

BLOCK = 1 << 16
PACKED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
JSON = (".jsonl", ".json", ".ndjson")
SEPARATED = (".csv", ".tsv")
COLUMNAR = (".parquet", ".arrow", ".feather")
UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as CSV, JSONL or text",
    b"\xd0\xcf\x11\xe0": "an office document; save it as CSV, JSONL or text",
    b"%PDF-": "a PDF document; extract its text first",
}


def format_of(path: Path) -> str:
    """The extension, behind that of any compression."""
    return (path.with_suffix("") if path.suffix.lower() in PACKED else path).suffix.lower()


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    start = file.peek(10)
    stream: Any
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=file)
    elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):
        require("pyarrow")
        import pyarrow  # type: ignore[import-untyped]

        stream = pyarrow.CompressedInputStream(file, "zstd")
    elif start.startswith(b"\xfd7zXZ"):
        stream = lzma.LZMAFile(file)  # noqa: SIM115
    elif re.match(rb"BZh\d1AY&SY", start):
        stream = bz2.BZ2File(file)
    else:
        return file
    return io.BufferedReader(stream, BLOCK)


def cell_as_json(value: object) -> object:
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeError:
        return {"bytes": len(value)}


def as_lines(rows: Iterable[tables.NumberedRow]) -> Iterator[str]:
    line = 1
    for number, row in rows:
        yield "\n" * (number - line) + json.dumps(row, ensure_ascii=False, default=cell_as_json) + "\n"
        line = number + 1


class DataFile:
    def __init__(self, path: Path, notify: Notify) -> None:
        self.path = path
        self.file = open(path, "rb")  # noqa: SIM115
        self.has_rows = True
        self.pieces = self.read(notify)
        self.ahead = self.take()  # Only reading shows what the file holds.

    def read(self, notify: Notify) -> Iterator[str]:
        stream = decompressed(self.file)
        start, form = stream.peek(8), format_of(self.path)
        for magic, what in UNREADABLE.items():
            if start.startswith(magic):
                raise Refusal(f"{self.path} is {what}")
        if start[257:262] == b"ustar":
            raise Refusal(f"{self.path} is a tar archive; unpack it, and name the folder")
        if form in COLUMNAR or start.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")):
            yield from as_lines(tables.columnar_rows(stream))
            return
        text = as_text(stream)
        if form in SEPARATED:
            lines = checked(iter(lambda: text.readline(tables.MOST_ROW_BYTES), ""), self.path)
            yield from as_lines(tables.separated_rows(lines, self.path, notify))
            return
        blocks = checked(iter(lambda: text.read(BLOCK), ""), self.path)
        first = next(blocks, "")
        self.has_rows = form in JSON or bool(re.match(r'\s*(\[\s*)?\{\s*"', first))
        yield first
        yield from blocks

    def more(self) -> str:
        """Empty only at the end."""
        block, self.ahead = self.ahead, ""
        return block or self.take()

    def take(self) -> str:
        taken, size = [], 0
        try:
            for piece in self.pieces:
                taken.append(piece)
                if (size := size + len(piece)) >= BLOCK:
                    break
        except Refusal:
            raise
        except Exception as error:  # Each codec and format has errors of its own.
            raise Refusal(f"cannot read {self.path}: {one_line(error)}; is it damaged or cut short?") from error
        return "".join(taken)

    def position(self) -> int:
        """About how many of the file's bytes have been read."""
        return self.path.stat().st_size if self.file.closed else self.file.tell()
