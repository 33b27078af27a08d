"""Writes the types of the Python package's keywords from the program's table of settings.

Usage, after a change to the table and a build: PYTHONPATH=build/python build/venv/bin/python scripts/write_keywords.py
"""

from pathlib import Path

from spillway import _native

TARGET = Path(__file__).resolve().parents[1] / "tools/python/spillway/_keywords.py"
HEAD = '''"""The keywords of Session and train, for type checkers. scripts/write_keywords.py writes this file."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

Text = str | os.PathLike[str]
'''
TYPES = {"": "bool", "N": "int", "X": "float", "SIZE": "int | str"}


def type_of(keyword: str, placeholder: str, repeated: bool) -> str:
    if keyword == "warmup":  # It also takes "10%".
        return "float | str"
    if "|" in placeholder and placeholder.islower():
        one = "Literal[" + ", ".join(f'"{word}"' for word in placeholder.split("|")) + "]"
    else:
        one = TYPES.get(placeholder, "Text")
    return f"{one} | Sequence[{one}]" if repeated else one


def source() -> str:
    def fields(of_loop: bool) -> str:
        return "".join(
            f"    {keyword}: {type_of(keyword, placeholder, repeated)} | None\n"
            for keyword, placeholder, repeated, belongs_to_loop in _native.describe_settings()
            if belongs_to_loop == of_loop and keyword != "model"
        )

    return (
        f"{HEAD}\n\nclass SessionKeywords(TypedDict, total=False):\n{fields(False)}"
        f"\n\nclass TrainKeywords(SessionKeywords, total=False):\n{fields(True)}"
    )


if __name__ == "__main__":
    TARGET.write_text(source(), encoding="utf-8")
