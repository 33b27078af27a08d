"""How the modules speak to the user."""

from collections.abc import Callable

Notify = Callable[[str], None]


class Refusal(Exception):
    """The message names the cause and the remedy."""


class BadRow(Refusal):
    """A refusal that is about one row, so its file and line go in front."""


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:60] + "..."
