"""Turns keywords into the text that the program's table of settings reads."""

import os
from collections.abc import Mapping
from typing import Any

Words = list[tuple[str, list[str]]]  # Each keyword with its values.


def words_of(keywords: Mapping[str, Any]) -> Words:
    """None stands for a setting's default."""
    return [
        (name, [_text(item) for item in (value if isinstance(value, list | tuple) else [value])])
        for name, value in keywords.items()
        if value is not None
    ]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
