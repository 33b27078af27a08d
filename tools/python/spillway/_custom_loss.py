"""The one place that needs PyTorch."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from ._native import Refusal
from .datum import Datum

if TYPE_CHECKING:
    from .session import CustomLoss


def differentiate(
    loss: "CustomLoss", data: Sequence[Datum], logprobs: list[NDArray[np.float32]]
) -> tuple[float, dict[str, Any], NDArray[np.float32]]:
    """The loss, its metrics, and its gradient by the log-probabilities of all rows, end to end."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.from_numpy(np.concatenate(logprobs)).requires_grad_()
        returned = loss(data, list(leaf.split([len(row) for row in logprobs])))
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise Refusal("the loss function must return a pair: the loss, and a dict of metrics")
        value, metrics = returned[0], dict(returned[1])
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            raise Refusal("the loss must be a tensor of one element; take its sum or its mean")
        gradient = torch.autograd.grad(value, leaf, allow_unused=True)[0] if value.requires_grad else None
    if gradient is None:
        raise Refusal("the loss does not depend on the log-probabilities; compute it from them with PyTorch")
    if not math.isfinite(value.item()) or not gradient.isfinite().all():
        raise Refusal(f"the loss, {value.item()}, or its gradient is not finite")
    return value.item(), metrics, gradient.numpy()
