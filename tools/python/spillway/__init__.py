"""Trains transformers that are larger than GPU memory.

`Session` is for loops and losses of your own, and `train` runs the loop of `spillway train`.
"""

from ._native import Error, Refusal, __version__
from .datum import Datum
from .results import PassResult, Plan, StepResult, Trace
from .session import Session
from .training import train

__all__ = ["Datum", "Error", "PassResult", "Plan", "Refusal", "Session", "StepResult", "Trace", "__version__", "train"]
