#!/usr/bin/env python3
"""Times another trainer on a workload's shape, on one GPU, and prints a line of figures.

tools/bench/peers.py gemini --model tools/bench/models/llama2-7b --seq-len 2048 --batch 4

`gemini` does Spillway's work: 16-bit products, AdamW with fp32 master weights and moments, and clipping at 1. It
recomputes its activations, without which it does not fit. The host figure needs a machine that is otherwise idle.
`compiled` is a ceiling instead: the forward and backward passes alone, compiled, with everything kept on the GPU.
"""

import argparse
import os
import resource
import statistics
import sys
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from unittest import mock

Finish = Callable[[Any], None]  # From a loss to updated weights.
WARM_UP_STEPS = 2
LEARNING_RATE = 1e-5
GIB = 2**30


def import_colossalai() -> Any:
    # It imports these for adapters and optimizers that Gemini does not use, and derives classes from Optimizer2State.
    unused = ["bitsandbytes", "bitsandbytes.optim.optimizer", "galore_torch", "peft"]
    unused += ["peft.utils.other", "peft.utils.save_and_load"]
    stand_ins = {name: mock.MagicMock(Optimizer2State=object) for name in unused if name not in sys.modules}
    sys.modules.update(stand_ins)
    import colossalai.nn.optimizer
    import colossalai.zero

    for name in stand_ins:
        del sys.modules[name]  # Or transformers would take them for installed.
    return colossalai


def with_gemini(model: Any, args: argparse.Namespace) -> tuple[Any, Finish]:
    import torch

    # The fastest fractions for Llama-2-7B on 80 GiB, at batches 4 and 16. Far more than that share goes to the host.
    tuned = 0.06 if args.batch <= 4 else 0.085
    colossalai = import_colossalai()
    colossalai.launch_from_torch()
    adamw = colossalai.nn.optimizer.HybridAdam(model.parameters(), lr=LEARNING_RATE)
    model = colossalai.zero.GeminiDDP(
        model,
        mixed_precision=torch.float16,  # Its vectorised AdamW on the host takes no bf16 gradients.
        placement_policy="static",
        offload_optim_frac=tuned if args.offload is None else args.offload,
        shard_param_frac=0.0,
        chunk_init_device=torch.device("cuda"),
        hidden_dim=model.config.hidden_size,
        search_range_m=128,
        max_prefetch=2,
        pin_memory=True,
    )
    # The loss scale starts low because a step that overflows skips the update, and would be timed as a fast one.
    optimizer = colossalai.zero.GeminiOptimizer(adamw, model, initial_scale=256, max_norm=1.0)

    def finish(loss: Any) -> None:
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    return model, finish


def with_compiled(model: Any, args: argparse.Namespace) -> tuple[Any, Finish]:
    for block in model.model.layers:
        block.compile(dynamic=False)

    def finish(loss: Any) -> None:
        loss.backward()
        model.zero_grad()

    return model, finish


# A peer's name: the package that it needs, and how it takes over a model.
PEERS = {
    "gemini": ("colossalai", with_gemini),
    "compiled": ("torch", with_compiled),
}


def available_host_bytes() -> int:
    return 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])


class HostWatch:
    """Follows the host's available memory, since the resident set can miss what the CUDA driver pins."""

    def __init__(self) -> None:
        self.first = self.least = available_host_bytes()
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self) -> None:
        while self.least > GIB:
            time.sleep(0.02)
            self.least = min(self.least, available_host_bytes())
        # A host that is full of pinned memory can stall for minutes before the kernel ends a process.
        print("stopped with less than 1 GiB of host memory left", file=sys.stderr, flush=True)
        os._exit(1)

    def peak_bytes(self) -> int:
        return max(self.first - self.least, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def measure(args: argparse.Namespace) -> str:
    host = HostWatch()
    started = time.perf_counter()
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    with torch.device("cuda"):
        auto: Any = transformers.AutoModelForCausalLM
        model = auto.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").train()
    if args.peer != "compiled":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model, finish = PEERS[args.peer][1](model, args)
    ends, losses = [], []
    for _ in range(args.steps):
        tokens = torch.randint(config.vocab_size, (args.batch, args.seq_len), device="cuda")
        loss = model(input_ids=tokens, labels=tokens).loss
        finish(loss)
        losses.append(loss.item())
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    seconds = statistics.median(ends[step] - ends[step - 1] for step in range(WARM_UP_STEPS, args.steps))
    return (
        f"{args.batch * args.seq_len / seconds:,.0f} tokens/s; step {seconds:.3f} s; "
        f"GPU {torch.cuda.max_memory_reserved() / GIB:.2f} GiB; "
        f"host {host.peak_bytes() / GIB:.2f} GiB; "
        f"first step done after {ends[0] - started:.1f} s; loss {losses[0]:.2f} to {losses[-1]:.2f}"
    )


def peer_parser(description: str | None, peers: Collection[str], model: str, steps: int) -> argparse.ArgumentParser:
    """The flags that every peer takes, as workloads.py gives them."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("--model", required=True, help=f"a folder with the config of {model}")
    parser.add_argument("--seq-len", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument(
        "--steps", type=int, default=steps, help=f"the median is taken over those after the first {WARM_UP_STEPS}"
    )
    return parser


def parse_peer_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps {args.steps} leaves none to time; give {WARM_UP_STEPS + 1} or more")
    return args


def main() -> None:
    parser = peer_parser(__doc__, PEERS, "a Llama-like model", steps=4)
    parser.add_argument(
        "--offload",
        type=float,
        help="the share of optimizer state on the host (0.06 up to batch 4, then 0.085)",
    )
    args = parse_peer_flags(parser)
    if args.offload is not None and (args.peer != "gemini" or not 0 <= args.offload <= 1):
        parser.error("--offload takes a share from 0 to 1, for gemini")
    one_rank = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    os.environ.update(one_rank | dict(os.environ))
    print(measure(args), flush=True)
    os._exit(0)  # Unpinning a hundred GiB tensor by tensor takes longer than the measurement.


if __name__ == "__main__":
    main()
