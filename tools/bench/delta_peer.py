#!/usr/bin/env python3
"""Times flash-linear-attention (the fla-core wheel) on the layer and the rows of `spillway bench delta-net`.

Its rule includes the lengths of queries and keys, which Spillway's convolution has. Each stage gets compact inputs of
its own, so the splits and joins between them, which a model pays for, are not counted. On Hopper it needs
Triton 3.7.1 or newer, and its first run spends minutes on compiling.
"""

import statistics
from collections.abc import Callable
from itertools import accumulate

import torch
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

KEY_HEADS, VALUE_HEADS, SIZE, TOKENS = 16, 32, 128, 32768
CHATS = [
    851, 486, 1491, 1228, 364, 1473, 231, 407, 288, 220, 1595, 645, 204, 1610, 1581, 2048, 236, 502, 190, 1079, 160,
    1290, 349, 522, 519, 484, 404, 597, 1220, 1016, 770, 615, 224, 1328, 581, 564, 499, 351, 576, 678, 148, 45, 659,
    833, 98, 380, 162, 243, 724,
]  # fmt: skip


def random(*shape: int, mean: float = 0) -> torch.Tensor:
    return (2 * torch.rand(shape, device="cuda") - 1 + mean).bfloat16().requires_grad_()


def milliseconds(stage: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> tuple[float, float]:
    """Forward and backward. Nothing waits between the repeats, so Python runs ahead of the GPU."""
    gradient = torch.randn_like(stage(*inputs))
    torch.autograd.grad(stage(*inputs), inputs, gradient)
    runs = [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(15)]
    for start, middle, end in runs:
        start.record()
        out = stage(*inputs)
        middle.record()
        torch.autograd.grad(out, inputs, gradient)
        end.record()
    torch.cuda.synchronize()
    forward, backward = (statistics.median(run[i].elapsed_time(run[i + 1]) for run in runs) for i in (0, 1))
    return forward, backward


def measure(name: str, lengths: list[int]) -> None:
    packed = len(set(lengths)) > 1
    rows = (1, TOKENS) if packed else (len(lengths), lengths[0])
    starts = torch.tensor([0, *accumulate(lengths)], device="cuda") if packed else None
    channels = (2 * KEY_HEADS + VALUE_HEADS) * SIZE
    convolution = milliseconds(
        lambda x, weight: causal_conv1d(x, weight, activation="silu", cu_seqlens=starts)[0],
        random(*rows, channels),
        random(channels, 4),
    )
    rule = milliseconds(
        lambda q, k, v, a, b, rates, biases: chunk_gated_delta_rule(
            q,
            k,
            v,
            a,
            b,
            A_log=rates,
            dt_bias=biases,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            cu_seqlens=starts,
        )[0],
        *(random(*rows, heads, SIZE) for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS)),
        *(random(*rows, VALUE_HEADS) for _ in "ab"),
        random(VALUE_HEADS),
        random(VALUE_HEADS, mean=-3),
    )
    norm = milliseconds(
        lambda x, z, weight: rms_norm_gated(x, z, weight, None),
        *(random(TOKENS * VALUE_HEADS, SIZE) for _ in "xz"),
        random(SIZE),
    )
    times = [convolution[0], rule[0], norm[0], norm[1], rule[1], convolution[1]]
    print(f"{name:<16}" + "".join(f"{time:12.3f}" for time in (*times, sum(times))), flush=True)


if __name__ == "__main__":
    stages = ("convolution", "rule", "norm", "norm", "rule", "convolution", "all")
    print(f"{'Milliseconds':<16}{'forward':>36}{'backward':>36}\n{'Rows':<16}" + "".join(f"{s:>12}" for s in stages))
    measure("8 of 4,096", [TOKENS // 8] * 8)
    measure("packed chats", CHATS)
