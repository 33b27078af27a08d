#!/usr/bin/env python3
"""Times another trainer on a workload's shape, on one GPU, and prints a line of figures.

tools/bench/peers.py fsdp2 --model tools/bench/models/llama2-7b --seq-len 2048 --batch 4

Each does Spillway's work: 16-bit products, AdamW with fp32 master weights and moments, and clipping at 1. Each
recomputes its activations, without which it does not fit.
"""

import argparse
import importlib.util
import os
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

Finish = Callable[[Any], None]  # From a loss to updated weights.
LEARNING_RATE = 1e-5


def with_fsdp2(model: Any, args: argparse.Namespace) -> tuple[Any, Finish]:
    import torch
    from torch.distributed import fsdp

    torch.distributed.init_process_group("cuda:nccl,cpu:gloo")
    for part in [*model.float().model.layers, model]:
        fsdp.fully_shard(
            part,
            reshard_after_forward=False,
            mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16),
            offload_policy=fsdp.CPUOffloadPolicy(),
        )
    adamw = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    def finish(loss: Any) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)
        adamw.step()
        adamw.zero_grad()

    return model, finish


def with_deepspeed(model: Any, args: argparse.Namespace) -> tuple[Any, Finish]:
    import deepspeed

    settings = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE}},
        "gradient_clipping": 1,
        "train_batch_size": args.batch,
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu", "ratio": args.offload or 0.6, "pin_memory": True},
            "sub_group_size": 200_000_000,
            "reduce_bucket_size": 200_000_000,
            "stage3_prefetch_bucket_size": 400_000_000,
            "stage3_max_live_parameters": 2_000_000_000,
            "overlap_comm": True,
        },
    }
    engine = deepspeed.initialize(config=settings, model=model, model_parameters=model.parameters())[0]

    def finish(loss: Any) -> None:
        engine.backward(loss)
        engine.step()

    return engine, finish


# A peer's name: the package that it needs, and how it takes over a model.
PEERS = {"fsdp2": ("torch", with_fsdp2), "deepspeed": ("deepspeed", with_deepspeed)}


def installed_peers() -> list[str]:
    return [name for name, (package, _) in PEERS.items() if importlib.util.find_spec(package)]


def measure(args: argparse.Namespace) -> str:
    started = time.perf_counter()
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    with torch.device("cuda"):
        auto: Any = transformers.AutoModelForCausalLM
        model = auto.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").train()
    model.gradient_checkpointing_enable()
    model, finish = PEERS[args.peer][1](model, args)
    ends = []
    for _ in range(args.steps):
        tokens = torch.randint(config.vocab_size, (args.batch, args.seq_len), device="cuda")
        finish(model(input_ids=tokens, labels=tokens).loss)
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    seconds = statistics.median(ends[step] - ends[step - 1] for step in range(2, args.steps))
    return (
        f"{args.batch * args.seq_len / seconds:,.0f} tokens/s; step {seconds:.3f} s; "
        f"GPU {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB; "
        f"host {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB; "
        f"first step done after {ends[0] - started:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--model", required=True, help="a folder with the config of a Llama-like model")
    parser.add_argument("--seq-len", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, default=4, help="the median is taken over those after the first 2")
    parser.add_argument("--offload", type=float, help="DeepSpeed's share of optimizer state on the host (0.6)")
    args = parser.parse_args()
    if args.steps < 3:
        parser.error(f"--steps {args.steps} leaves none to time; give 3 or more")
    one_rank = {"WORLD_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    os.environ.update(one_rank | dict(os.environ))
    print(measure(args), flush=True)
    os._exit(0)  # Unpinning a hundred GiB tensor by tensor takes longer than the measurement.


if __name__ == "__main__":
    main()
