import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import spillway

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
LLAMA = FIXTURES / "models/llama"
ROWS = FIXTURES / "models/rows.jsonl"
CHATS = FIXTURES / "data/chats.jsonl"

# As tests/fixtures/make_fixtures.py has trained with PyTorch.
RECIPE = {
    "device": "cpu",
    "deterministic": True,
    "seq_len": 208,
    "lr": 3e-3,
    "adam_beta2": 0.95,
    "adam_eps": 1e-4,
    "weight_decay": 0.1,
    "max_grad_norm": 0.1,
    "notify": None,
}
RUN = {**RECIPE, "data": ROWS, "batch": 8, "no_pack": True, "lr_schedule": "constant", "warmup": 0}


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def fixture_data():
    """Weighted for the mean over the targets."""
    rows = [(row["input_ids"][:-1], np.array(row["labels"][1:])) for row in lines_of(ROWS)]
    targets = sum(np.sum(labels >= 0) for _, labels in rows)
    return [spillway.Datum(ids, np.maximum(labels, 0), (labels >= 0) / targets) for ids, labels in rows]


def opened(model=LLAMA, **settings):
    return spillway.Session(model, **(RECIPE | settings))


def take_step(session):
    return session.forward_backward(fixture_data()).loss, session.optim_step().grad_norm


def weights_in(folder):
    return load_file(Path(folder, "model.safetensors"))


def program(*arguments, **options):
    command = [sys.executable, "-m", "spillway", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def children(parent="self"):
    found = []
    for listing in Path(f"/proc/{parent}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, listing.read_text().split())
    return sorted(found)


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    while not condition():
        time.sleep(0.02)
