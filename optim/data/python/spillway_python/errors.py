"""How the modules speak to the user."""

import importlib.util
import reprlib
import sys
from collections.abc import Callable

Notify = Callable[[str], None]


class Refusal(Exception):
    """The message names the cause and the remedy."""


class BadRow(Refusal):
    """A refusal that is about one row, so its file and line go in front."""


def brief(value: object) -> str:
    text = repr(value[:61]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 60 else text[:60] + "..."


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def require(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise Refusal(
            f"{sys.executable} lacks {', '.join(missing)}; run `{sys.executable} -m pip install {' '.join(missing)}`, "
            "or set SPILLWAY_PYTHON to a Python that has them (PyTorch is not needed)"
        )
