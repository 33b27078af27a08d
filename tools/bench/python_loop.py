#!/usr/bin/env python3
"""Times `spillway train`, and then a loop in Python with the same settings. The defaults are workload W2.

The package must be importable: install its wheel, or set PYTHONPATH=build/python.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import HERE, WARM_UP_STEPS, WORKLOADS

import spillway


def program_seconds(args: argparse.Namespace) -> list[float]:
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in vars(args).items()]
        flags += ["--from-scratch", "--random-data", "--no-save", f"--out={out}"]
        subprocess.run([sys.executable, "-m", "spillway", "train", *flags], check=True)
        return [json.loads(line)["step_seconds"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def loop_seconds(args: argparse.Namespace) -> list[float]:
    """Each includes making the rows, as lists, which is the slowest way to give them."""
    vocabulary = json.loads((args.model / "config.json").read_text())["vocab_size"]
    random = np.random.default_rng(0)
    weights = [1 / (args.batch * args.seq_len)] * args.seq_len
    seconds = []
    with spillway.Session(
        args.model, from_scratch=True, device=args.device, seq_len=args.seq_len, batch=args.batch
    ) as session:
        for _ in range(args.steps):
            started = time.perf_counter()
            rows = random.integers(vocabulary, size=(args.batch, args.seq_len + 1)).tolist()
            loss = session.forward_backward([spillway.Datum(row[:-1], row[1:], weights) for row in rows]).loss
            step = session.optim_step()
            seconds.append(time.perf_counter() - started)
            print(f"step {step.step}  loss {loss:.4f}  {seconds[-1]:.3f} s", file=sys.stderr)
    return seconds


def main() -> None:
    workload = WORKLOADS["W2"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, default=HERE / "models" / workload.model, help="a folder with a config")
    parser.add_argument("--seq-len", type=int, default=workload.seq_len)
    parser.add_argument("--batch", type=int, default=workload.batch)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=workload.steps, help=f"the first {WARM_UP_STEPS} are not timed")
    args = parser.parse_args()
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps {args.steps} leaves none to time; give {WARM_UP_STEPS + 1} or more")
    program, loop = (statistics.median(measure(args)[WARM_UP_STEPS:]) for measure in (program_seconds, loop_seconds))
    tokens = args.batch * args.seq_len
    print(f"spillway train: {tokens / program:,.0f} tokens/s; step {program:.3f} s")
    print(f"Python loop: {tokens / loop:,.0f} tokens/s; step {loop:.3f} s; {program / loop:.1%} of the program")


if __name__ == "__main__":
    main()
