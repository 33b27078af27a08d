#!/usr/bin/env python3
"""Times another trainer's LoRA on packed chats, on one GPU, and prints a line of figures.

tools/bench/lora_peers.py liger --model tools/bench/models/qwen3-8b --seq-len 2048 --batch 16

`liger` is transformers and PEFT with Liger's kernels, and `unsloth` is Unsloth's FastLanguageModel. Both train adapters
of rank 16 on attention and the MLPs with AdamW and clipping at 1. They keep everything on the GPU, recompute nothing
and see no padding. `unsloth` first writes the random weights to a temporary folder.
"""

import argparse
import gc
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any

from chats import NO_TARGET, Chat, draw_chats, pack
from lora_models import LORA_PEERS, Loss
from peers import GIB, LEARNING_RATE, WARM_UP_STEPS, parse_peer_flags, peer_parser


@dataclass(frozen=True)
class Step:
    tokens: int
    seconds: float
    loss: float


def joined(chats: list[Chat]) -> tuple[dict[str, Any], list[int]]:
    """The chats as one row, and their lengths. None starts with a target, so no loss crosses from one to the next."""
    import torch

    lengths = [len(chat["input_ids"]) for chat in chats]
    row = {name: [token for chat in chats for token in chat[name]] for name in ("input_ids", "labels")}
    row["position_ids"] = [position for length in lengths for position in range(length)]
    return {name: torch.tensor([values], device="cuda") for name, values in row.items()}, lengths


def train_step(loss_of: Loss, optimizer: Any, sequences: list[list[Chat]], micro_batch: int) -> Step:
    import torch

    groups = (sequences[at : at + micro_batch] for at in range(0, len(sequences), micro_batch))
    rows = [joined([chat for sequence in group for chat in sequence]) for group in groups]
    targets = sum(int((row["labels"] != NO_TARGET).sum()) for row, _ in rows)
    started = time.perf_counter()  # A trainer's loader would have made the rows during the step before.
    losses = []
    for row, lengths in rows:
        loss = loss_of(row, lengths, targets)
        loss.backward()
        losses.append(loss.detach())
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    return Step(sum(sum(lengths) for _, lengths in rows), seconds, float(sum(losses)))


def measure(args: argparse.Namespace) -> str:
    started = time.perf_counter()
    import torch

    model, loss_of = LORA_PEERS[args.peer][1](args.model, args.seq_len)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)
    sequences = pack(draw_chats(args.seq_len, args.batch, args.steps), args.seq_len)
    batches = [sequences[step * args.batch : (step + 1) * args.batch] for step in range(args.steps)]
    set_up = time.perf_counter() - started
    gc.freeze()  # Or a collection walks all that the imports made, in the middle of a step.
    results = []
    for micro_batch in sorted({min(size, args.batch) for size in args.micro_batch}):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            steps = [train_step(loss_of, optimizer, batch, micro_batch) for batch in batches]
        except torch.OutOfMemoryError:
            print(f"micro-batch {micro_batch} does not fit", file=sys.stderr)
            break
        rate = statistics.median(step.tokens / step.seconds for step in steps[WARM_UP_STEPS:])
        figures = (
            f"{rate:,.0f} tokens/s; step {statistics.median(step.seconds for step in steps[WARM_UP_STEPS:]):.3f} s; "
            f"micro-batch {micro_batch}; GPU {torch.cuda.max_memory_reserved() / GIB:.2f} GiB; "
            f"set up in {set_up:.1f} s; loss {steps[0].loss:.2f} to {steps[-1].loss:.2f}"
        )
        print(f"{figures}; steps of {', '.join(f'{step.seconds:.2f}' for step in steps)} s", file=sys.stderr)
        results.append((rate, figures))
    if not results:
        sys.exit("no micro-batch fits; give a smaller --micro-batch")
    return max(results)[1]


def main() -> None:
    parser = peer_parser(__doc__, LORA_PEERS, "a dense model without windows", steps=6)
    parser.add_argument(
        "--micro-batch",
        type=int,
        nargs="+",
        default=[4, 6, 8],
        help="sequences a pass; of several, the fastest that fits is reported (4 6 8)",
    )
    args = parse_peer_flags(parser)
    if args.seq_len < 2 or min(args.batch, *args.micro_batch) < 1:
        parser.error("--seq-len must be 2 or more, and --batch and --micro-batch 1 or more")
    print(measure(args), flush=True)


if __name__ == "__main__":
    main()
