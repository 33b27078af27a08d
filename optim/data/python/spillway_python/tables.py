"""The rows of Parquet, Arrow, CSV and TSV files, a few at a time. No cell's type is ever guessed."""

import ast
import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .errors import Notify, Refusal, brief, require
from .values import Json, unpacked

NumberedRow = tuple[int, Json]

MOST_ROW_BYTES = 64 << 20
MOST_LITERAL_BYTES = 1 << 20  # Parsing Python takes hundreds of bytes a character.
MOST_LINES_ABOVE_HEADER = 50
ROWS_AT_ONCE = 64
NUMBER_LISTS = {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "token_type_ids"}
NUMBER_LISTS |= {"prompt_ids", "chosen_ids", "rejected_ids"}
TEXT_OR_CHAT = {"prompt", "completion", "response", "chosen", "rejected"}
COLUMNS = (
    NUMBER_LISTS | TEXT_OR_CHAT | {"text", "messages", "conversations", "instruction", "input", "output", "system"}
)
NO_SEPARATOR = "\uffff"


def column_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip(" \t\ufeff").lower())


def columnar_rows(stream: io.BufferedReader) -> Iterator[NumberedRow]:
    require("pyarrow")
    import pyarrow.ipc  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    start = stream.peek(8)
    if start.startswith(b"PAR1"):
        table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        batches = table.iter_batches(ROWS_AT_ONCE, use_threads=False)
    elif start.startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(stream)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(stream)
    number = 0
    for batch in batches:
        # A column that has the very name keeps it.
        names = {
            name: name if column_name(name) in batch.schema.names else column_name(name) for name in batch.schema.names
        }
        for first in range(0, batch.num_rows, ROWS_AT_ONCE):
            for row in batch.slice(first, ROWS_AT_ONCE).to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield number, {names[name]: value for name, value in row.items()}


@dataclass
class Header:
    """The line that names the columns. It also shows how the other lines are written."""

    line: str
    separator: str

    def reader(self, lines: Any, strict: bool = True) -> Any:
        if self.line.rstrip("\n").endswith(" "):
            lines = (re.sub(r" (?=\n?\Z)", "", line) for line in lines)
        padded = self.line.count(self.separator + " ") >= max(1, self.line.rstrip().count(self.separator) - 1)
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=padded, strict=strict)

    def names(self) -> list[str]:
        return [column_name(cell) for cell in next(self.reader([self.line], strict=False), [])]


def header_in(line: str, default: str) -> Header | None:
    """The separator is the one under which the line names the most columns that rows can have."""
    marks = dict.fromkeys([*re.findall(r'[^\w"\n \ufeff]', line[:4096]), NO_SEPARATOR, " "])
    headers = [Header(line, mark) for mark in sorted(marks, key=lambda mark: mark != default)]
    best = max(headers, key=lambda header: len(COLUMNS.intersection(header.names())))
    names = best.names()
    # Words of a title may be among the names by chance.
    plausible = best.separator in ",;\t|" or len(names) == 1 or len(COLUMNS.intersection(names)) == len(names)
    plausible |= best.separator != " " and len(COLUMNS.intersection(names)) > 1
    return best if plausible and COLUMNS.intersection(names) else None


def find_header(lines: Iterator[str], path: Path, notify: Notify) -> tuple[int, Header]:
    default = "\t" if ".tsv" in path.name.lower() else ","
    above: list[str] = []
    for number, line in enumerate(islice(lines, MOST_LINES_ABOVE_HEADER), 1):
        if hint := re.fullmatch(r'"?sep=(.)"?\s*', line):
            default = hint.group(1)
        elif header := header_in(line, default):
            if any(sum(map(bool, Header(title, header.separator).names())) > 1 for title in above if title[0] != "#"):
                raise Refusal(f"{path}:{number}: other rows stand above these column names; remove them")
            if above:
                notify(f"{path}: the table starts on line {number}, and the lines above it are left out")
            return number, header
        elif re.search(r"\w", line):
            above.append(line)
    if not above:
        raise Refusal(f"{path} has no rows")
    raise Refusal(
        f"{path}: its first row is {brief(above[0].strip())}, but must name the columns: text, messages, prompt and "
        "completion, or instruction and output; rename them"
    )


def as_chat(cell: str) -> Any:
    """Messages as JSON, or as Python prints them, which is how pandas and datasets save them. None for other text."""
    if not re.match(r"""\[?\s*\{\s*["']""", cell):
        return None
    value = unpacked(cell)
    if isinstance(value, str) and len(cell) <= MOST_LITERAL_BYTES:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", cell))  # NumPy writes no commas.
    if isinstance(value, str):  # As a list, it is refused by line.
        return [cell] if re.match(r"\[\{'(role|from|content|value)': ", cell) else None
    turns = value if isinstance(value, list) else [value]
    has_roles = all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)
    # One object may also be an answer in JSON.
    return value if has_roles and (value is turns or not {"content", "value"}.isdisjoint(value)) else None


def cell_value(name: str, cell: str) -> Any:
    if name in NUMBER_LISTS:
        return unpacked(cell) if cell else None
    if name in TEXT_OR_CHAT or name in ("messages", "conversations"):
        return as_chat(cell) or cell or None
    return cell or None


def row_of(names: list[str], cells: list[str]) -> Json:
    """An empty cell is an absent one, so that a table can mix shapes."""
    row = {name: cell_value(name, cell) for name, cell in zip(names, cells, strict=False)}
    if "instruction" in row and row.get("input"):  # The whole question may stand in the input.
        row["instruction"] = row["instruction"] or ""
    return row


def separated_rows(lines: Iterator[str], path: Path, notify: Notify) -> Iterator[NumberedRow]:
    csv.field_size_limit(MOST_ROW_BYTES)
    header_number, header = find_header(lines, path, notify)
    names = header.names()
    if twice := sorted(name for name in COLUMNS if names.count(name) > 1):
        raise Refusal(f"{path}:{header_number}: two columns are named {twice[0]}; rename or remove one")
    while not names[-1]:
        names.pop()
    reader = header.reader(chain([header.line], lines))
    number = header_number
    try:
        heading = next(reader)
        number += 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise Refusal(
                    f"{path}:{number}: the row has more cells than the {len(names)} named columns; put quotes around "
                    f"a cell that holds {header.separator!r}, or name every column"
                )
            # Joining files leaves their headers between the rows.
            if any(cell.strip() for cell in cells) and [cells[0].lstrip("\ufeff"), *cells[1:]] != heading:
                yield number, row_of(names, cells)
            number = header_number + reader.line_num
    except csv.Error as error:
        raise Refusal(
            f"{path}:{number}: the row cannot be read ({error}); a cell with quotes in it must stand in quotes, with "
            "its own doubled"
        ) from error
