"""A row of training data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._native import Refusal


@dataclass(frozen=True)
class Datum:
    """Three lists or arrays of one length. `targets[i]` follows `tokens[i]`, and its loss counts `weights[i]` times."""

    tokens: Sequence[int] | NDArray[np.integer[Any]]
    targets: Sequence[int] | NDArray[np.integer[Any]]
    weights: Sequence[float] | NDArray[np.floating[Any]]


class Rows(NamedTuple):
    """The rows of one call, end to end."""

    tokens: NDArray[np.int32]
    targets: NDArray[np.int32]
    weights: NDArray[np.float32]
    lengths: NDArray[np.int64]

    def split(self, values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        return np.split(values, np.cumsum(self.lengths)[:-1])


def join(data: Sequence[Datum]) -> Rows:
    if isinstance(data, Datum) or len(data) == 0:
        raise Refusal("give a list of at least one Datum")
    tokens, targets, weights = zip(
        *(_checked(datum, f"data[{index}]") for index, datum in enumerate(data)), strict=True
    )
    return Rows(
        np.concatenate(tokens).astype(np.int32),
        np.concatenate(targets).astype(np.int32),
        np.concatenate(weights).astype(np.float32),
        np.array([len(row) for row in tokens], np.int64),
    )


def _checked(datum: Datum, name: str) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    if not isinstance(datum, Datum):
        raise Refusal(f"{name} is a {type(datum).__name__}, not a Datum; Session.datums() turns chats into those")
    tokens, targets = _ids(datum.tokens, f"{name}.tokens"), _ids(datum.targets, f"{name}.targets")
    weights = _array(datum.weights, f"{name}.weights", "biuf", "numbers")
    if not len(tokens) == len(targets) == len(weights):
        raise Refusal(
            f"{name} has {len(tokens)} tokens, {len(targets)} targets and {len(weights)} weights; give as many of each"
        )
    if not np.all(np.abs(weights.astype(np.float64)) <= np.finfo(np.float32).max):
        raise Refusal(f"{name}.weights has a value that is not finite")
    return tokens, targets, weights


def _ids(values: object, name: str) -> NDArray[Any]:
    ids = _array(values, name, "iu", "integers")
    if ids.min() < 0:
        raise Refusal(f"{name} has the id {ids.min()}; to leave a target out, give it any id and the weight 0")
    if ids.max() > np.iinfo(np.int32).max:
        raise Refusal(f"{name} has the id {ids.max()}, which is not in the model's vocabulary")
    return ids


def _array(values: object, name: str, kinds: str, what: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Refusal(f"{name} must be a flat list of {what}: {error}") from error
    if array.size == 0:
        raise Refusal(f"{name} is empty; leave that row out")
    if array.ndim != 1 or array.dtype.kind not in kinds:
        raise Refusal(f"{name} must be a flat list of {what}, but has the shape {array.shape} and type {array.dtype}")
    return array
