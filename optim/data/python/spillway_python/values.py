"""Reads the values of a row, however a table or an export has bent them."""

import json
import math
from typing import Any

from .errors import BadRow, brief

Json = dict[str, Any]


def present(value: Json) -> Json:
    """Tables give null or NaN for what a row lacks, and templates test only whether a key is there."""
    return {
        key: entry
        for key, entry in value.items()
        if entry is not None and not (isinstance(entry, float) and math.isnan(entry))
    }


def unpacked(value: Any) -> Any:
    """Nested values are often stored as strings of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def string(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):  # An answer such as 42, from a spreadsheet.
        return str(value)
    raise BadRow(f"{name} is {brief(value)}, but must be a string")


def objects(value: Any, name: str) -> list[Json]:
    value = unpacked(value)
    entries: list[Any] = [unpacked(entry) for entry in value] if isinstance(value, list) else [None]
    if not all(isinstance(entry, dict) for entry in entries):
        raise BadRow(f"{name} is {brief(value)}, but must be a list of objects, in JSON")
    return entries


def is_off(value: Any) -> bool:
    """False or 0, also as a spreadsheet's text."""
    return value.strip().lower() in ("false", "no", "0", "0.0") if isinstance(value, str) else value == 0


def first_key(row: Json, *keys: str) -> str:
    for key in keys:
        if key in row:
            return key
    raise BadRow(f"the row has no {keys[0]}; its keys are {brief(list(row))}")
