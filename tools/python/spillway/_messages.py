"""What a caller and the ranks that serve it tell each other."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Call:
    method: str  # Of Service.
    arguments: tuple[Any, ...]


@dataclass
class Interrupt:
    """Asks the present call to end early."""


@dataclass
class Verdict:
    """Answers Metrics."""

    stop: bool


@dataclass
class Close:
    pass


@dataclass
class Note:
    line: str


@dataclass
class Metrics:
    line: str  # JSON. Training waits for the Verdict.


@dataclass
class Reply:
    """Ends a call on one rank."""

    value: Any = None
    error: Exception | None = None
    is_fatal: bool = False  # The rank is gone, or about to go.


Request = Call | Interrupt | Verdict | Close
Event = Note | Metrics | Reply
