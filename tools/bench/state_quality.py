#!/usr/bin/env python3
"""Trains a small model from scratch with exact state, smaller state and fp8 products, and compares held-out losses.

tools/bench/state_quality.py --data TOKENS [--steps 1000] [--flags="--seed 2"]
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
RECIPE = "--from-scratch --no-save --precision bf16 --seq-len 256 --batch 16 --lr 1e-3 --eval-split 0.05"
STATES = {  # The first is the one that the others are set against.
    "exact": "",
    "bf16 moments": "--moments bf16",
    "int8 moments": "--moments int8",
    "no master weights": "--no-master-weights",
    "no master weights, int8 moments": "--no-master-weights --moments int8",
    "fp8 products": "--matmul fp8",
}


def metrics_of(command: list[str]) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as out:
        done = subprocess.run([*command, "--out", out], stderr=subprocess.PIPE, text=True)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def growth(lines: list[dict[str, float]], key: str) -> str:
    """How much a peak rose after the first tenth of the run, by when every kernel has been loaded."""
    peaks = [line[key] for line in lines if "loss" in line]
    return f"{(peaks[-1] - peaks[len(peaks) // 10]) / 2**20:+.1f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="rows of input_ids below 32,000, or a token file")
    parser.add_argument("--model", default=str(HERE / "models/llama-35m"))
    parser.add_argument("--program", default=str(HERE.parents[1] / "build/bin/spillway"))
    parser.add_argument("--steps", default="1000")
    parser.add_argument("--flags", default="", help="more flags for spillway train")
    parser.add_argument("--only", nargs="+", choices=list(STATES)[1:], help="what to set against exact state")
    args = parser.parse_args()
    command = [args.program, "train", "--model", args.model, "--data", args.data, "--steps", args.steps]
    losses: list[float] = []
    for name, flags in STATES.items():
        if losses and args.only and name not in args.only:
            continue
        lines = metrics_of([*command, "--eval-every", args.steps, *shlex.split(f"{RECIPE} {flags} {args.flags}")])
        losses.append([line["eval_loss"] for line in lines if "eval_loss" in line][-1])
        print(
            f"{name}: held-out loss {losses[-1]:.4f} ({losses[-1] / losses[0] - 1:+.2%}); "
            f"GPU peak {growth(lines, 'device_peak_bytes')}, host peak {growth(lines, 'host_peak_bytes')}",
            flush=True,
        )


if __name__ == "__main__":
    main()
