"""What a session's calls return."""

import html
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class PassResult:
    loss: float
    """-sum(weight * logprob) over all rows, or the value of a custom loss."""
    logprobs: list[NDArray[np.float32]] = field(repr=False)
    """For each row, the log-probability of each target."""
    metrics: dict[str, Any]
    """Those of a custom loss, and `balance_loss` for a model with experts."""


@dataclass(frozen=True)
class StepResult:
    step: int
    grad_norm: float
    """Before clipping."""
    lr: float
    loss_scale: float
    skipped: bool
    """The gradient was not finite, so the weights stand as they were."""


@dataclass(frozen=True, repr=False)
class Plan:
    """Where every byte lives, and where the time goes."""

    text: str
    figures: dict[str, Any]
    """As `spillway plan --json` gives them."""

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Trace:
    """A step, moment by moment. A notebook shows it as a page."""

    text: str
    page: str
    """HTML that needs no other file."""

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.page, encoding="utf-8")

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.page)}"></iframe>'
