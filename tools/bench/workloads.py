#!/usr/bin/env python3
"""Runs the benchmark workloads through `spillway train`, and prints a line of figures for each.

tools/bench/workloads.py W1 W2 [--steps 6] [--peers] [--static] [--trace] [--flags="--recompute all"]
"""

import argparse
import importlib.util
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from chats import draw_chats
from lora_models import LORA_PEERS
from peers import PEERS

HERE = Path(__file__).resolve().parent
MIB = 2**20
GIB = 2**30
WARM_UP_STEPS = 2  # The first has no update to finish, and both still try kernels.
SMALL_STATE = "--no-master-weights --moments int8 --max-grad-norm 0"
WHOLE_HOST = "--host-memory 116GiB"
LORA = "--lora-rank 16"
NF4 = "--base-dtype nf4"
FP8 = "--matmul fp8"
RESIDENT = "--optimizer sgd --no-master-weights --max-grad-norm 0 --recompute none --placement static"
OFFLOADERS = ("gemini",)


@dataclass(frozen=True)
class Workload:
    model: str
    seq_len: int
    batch: int
    flags: str = ""
    steps: int = 6
    peers: tuple[str, ...] = ()  # Those that it fits, on a host of 128 GiB.
    chats: bool = False  # Packed rows of many lengths, instead of full ones.


WORKLOADS = {
    "W1": Workload("llama2-7b", 2048, 4, steps=12, peers=OFFLOADERS),
    "W1-static": Workload("llama2-7b", 2048, 4, "--offload-optim-frac 0.25 --offload-param-frac 0.25", steps=12),
    "W2": Workload("llama2-7b", 2048, 16, peers=OFFLOADERS),
    "W3": Workload("llama2-7b", 2048, 16, "--gpu-memory 24GiB"),
    "W4": Workload("llama3-8b", 1024, 512, steps=2),
    "W5": Workload("llama2-13b", 2048, 16, steps=4),
    "W6": Workload("qwen2.5-32b", 2048, 16, f"{SMALL_STATE} {WHOLE_HOST}", steps=3),
    "W7": Workload("qwen3-30b-a3b", 2048, 16, SMALL_STATE, steps=4),
    "C1": Workload("qwen3-8b", 2048, 16, chats=True),
    "L1": Workload("qwen3-8b", 2048, 16, LORA, peers=tuple(LORA_PEERS), chats=True),
    "X1": Workload("qwen3-8b", 131072, 1, f"{LORA} --gpu-memory 24GiB {WHOLE_HOST}", steps=2),
    "F1": Workload("llama2-7b", 2048, 16, FP8),
    "F2": Workload("llama3-8b", 1024, 512, FP8, steps=2),
    "F3": Workload("qwen2.5-32b", 2048, 16, f"{FP8} {SMALL_STATE} {WHOLE_HOST}", steps=3),
    "F4": Workload("qwen3-8b", 2048, 16, f"{FP8} {LORA}", chats=True),
    "M1": Workload("qwen3.5-9b", 2048, 16, steps=5, chats=True),
    "M2": Workload("gemma3-12b", 2048, 16, WHOLE_HOST, steps=4, chats=True),
    "M3": Workload("qwen3.5-35b-a3b", 2048, 16, LORA, steps=12, chats=True),
    "M4": Workload("gemma4-31b", 2048, 16, LORA, steps=3, chats=True),
    "Q1": Workload("llama3.3-70b", 2048, 16, f"{LORA} {NF4} --gpu-memory 24GiB --host-memory 60GiB", steps=2),
    "Q2": Workload("gpt-oss-120b", 2048, 16, LORA, steps=4, chats=True),
    "Q3": Workload("qwen3-235b-a22b", 2048, 16, f"{LORA} {NF4} {WHOLE_HOST}", steps=2),
    "D1": Workload("qwen3-1.7b", 2048, 128, "--gpu-memory 8GiB --host-memory 6GiB --offload-dir spill", steps=3),
    "small": Workload("qwen3-0.6b", 2048, 16, steps=12, chats=True),
    "lora": Workload("qwen2.5-32b", 2048, 16, f"{LORA} --gpu-memory 24GiB", steps=3),
    "long": Workload("llama3-8b", 65536, 1, steps=2),
    "resident": Workload("llama2-7b", 2048, 4, RESIDENT, steps=12, peers=("compiled",)),
}


def flags_of(workload: Workload, extra: str) -> list[str]:
    return [
        *("--model", str(HERE / "models" / workload.model), "--from-scratch", "--no-save", "--device", "cuda"),
        *("--seq-len", str(workload.seq_len), "--batch", str(workload.batch)),
        *shlex.split(workload.flags),
        *shlex.split(extra),
    ]


def data_flags(workload: Workload, steps: int, extra: str, folder: Path) -> list[str]:
    if "--data" in shlex.split(extra):
        return []
    if not workload.chats:
        return ["--random-data"]
    path = folder / "chats.jsonl"
    path.write_text("".join(f"{json.dumps(chat)}\n" for chat in draw_chats(workload.seq_len, workload.batch, steps)))
    return ["--data", str(path)]


def train(command: list[str]) -> float:
    """Runs the command with its progress shown, and returns the seconds from launch to the end of the first step."""
    started = time.perf_counter()
    first_step = float("nan")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if line.startswith("step 1/"):
                first_step = time.perf_counter() - started
            sys.stderr.write(line)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return first_step


def measure(program: str, workload: Workload, steps: int, extra: str) -> str:
    flags = flags_of(workload, extra)
    with tempfile.TemporaryDirectory() as scratch:
        data = data_flags(workload, steps, extra, Path(scratch))
        out = f"{scratch}/run"
        first_step = train([program, "train", *flags, *data, "--steps", str(steps), "--out", out])
        lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
        planned = subprocess.run([program, "plan", *flags, *data, "--json"], check=True, stdout=subprocess.PIPE)
    plan = json.loads(planned.stdout)
    steady = [line for line in lines if "loss" in line][min(WARM_UP_STEPS, steps - 1) :]
    losses = [line["loss"] for line in lines if "loss" in line]
    seconds = statistics.median(line["step_seconds"] for line in steady)
    tokens = statistics.median(line["tokens"] / line["step_seconds"] for line in steady)
    growth = [(steady[-1][peak] - steady[0][peak]) / MIB for peak in ("device_peak_bytes", "host_peak_bytes")]
    return (
        f"{tokens:,.0f} tokens/s, {100 * plan['model_flops'] / seconds / plan['matrix_rate']:.0f}% of the matrix rate; "
        f"step {seconds:.3f} s (planned {plan['step_seconds']:.3f}); "
        f"GPU {steady[-1]['device_peak_bytes'] / GIB:.2f} GiB (planned {plan['device_bytes'] / GIB:.2f}); "
        f"host {steady[-1]['host_peak_bytes'] / GIB:.2f} GiB (planned {plan['host_bytes'] / GIB:.2f}); "
        f"peaks grew by {growth[0]:.0f} and {growth[1]:.0f} MiB; "
        f"state {plan['state_bytes'] / plan['parameters']:.2f} bytes a parameter; "
        f"first step done after {first_step:.1f} s; loss {losses[0]:.2f} to {losses[-1]:.2f}"
    )


def measure_static(program: str, workload: Workload, steps: int, extra: str) -> str:
    tune = subprocess.run([program, "tune", *flags_of(workload, extra)], check=True, stdout=subprocess.PIPE, text=True)
    best = tune.stdout.partition("Best static flags: ")[2].partition("\n")[0]
    return f"{measure(program, workload, steps, f'{extra} {best}')}; {best}" if best else "none fits"


def trace(program: str, workload: Workload, steps: int, extra: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        data = data_flags(workload, steps, extra, Path(scratch))
        command = [program, "trace", *flags_of(workload, extra), *data, "--steps", str(max(steps, 2))]
        return "\n" + subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def is_installed(peer: str) -> bool:
    package = LORA_PEERS[peer][0] if peer in LORA_PEERS else PEERS[peer][0]
    return importlib.util.find_spec(package) is not None


def measure_peer(peer: str, workload: Workload) -> str:
    shape = [
        "--model",
        str(HERE / "models" / workload.model),
        f"--seq-len={workload.seq_len}",
        f"--batch={workload.batch}",
    ]
    script = HERE / ("lora_peers.py" if peer in LORA_PEERS else "peers.py")
    done = subprocess.run([sys.executable, str(script), peer, *shape], stdout=subprocess.PIPE, text=True)
    return done.stdout.splitlines()[-1] if done.returncode == 0 else f"failed with exit status {done.returncode}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--program", default=str(HERE.parents[1] / "build/bin/spillway"))
    parser.add_argument("--steps", type=int, help=f"the median is taken over those after the first {WARM_UP_STEPS}")
    parser.add_argument("--flags", default="", help="more flags for spillway train, such as --data FILE")
    parser.add_argument("--peers", action="store_true", help="also the installed peers of W1, W2, L1 and resident")
    parser.add_argument("--static", action="store_true", help="also the best static placement that `tune` finds")
    parser.add_argument("--trace", action="store_true", help="also a traced run, which shows where the time goes")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}")
    runs = {"": measure} | ({", static": measure_static} if args.static else {})
    runs |= {", traced": trace} if args.trace else {}
    failures = 0
    for name in args.names or WORKLOADS:
        workload = WORKLOADS[name]
        for label, run in runs.items():
            try:
                figures = run(args.program, workload, args.steps or workload.steps, args.flags)
            except subprocess.CalledProcessError as error:
                figures = f"failed with exit status {error.returncode}"
                failures += 1
            print(f"{name}{label}: {figures}", flush=True)
        for peer in workload.peers if args.peers else ():
            if is_installed(peer):
                print(f"{name}, {peer}: {measure_peer(peer, workload)}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
