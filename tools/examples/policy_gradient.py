"""Makes the better of some given answers likelier, with a clipped policy-gradient loss as in PPO and GRPO.

Usage: policy_gradient.py MODEL SAMPLES.jsonl OUT

A line is {"prompt": "...", "completions": ["...", ...], "rewards": [1.0, ...]}, where the model wrote the completions.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import spillway

PASSES = 4
CLIP = 0.2
LEARNING_RATE = 1e-5

model, samples_file, out = sys.argv[1:]
rows, advantages = [], []
for group in map(json.loads, Path(samples_file).read_text(encoding="utf-8").splitlines()):
    for completion, reward in zip(group["completions"], group["rewards"], strict=True):
        rows.append({"prompt": group["prompt"], "completion": completion})
        advantages.append((reward - np.mean(group["rewards"])) / (np.std(group["rewards"]) + 1e-6))

with spillway.Session(model) as session:
    data = session.datums(rows)  # The weight is 1 on the completion, and 0 on the prompt.
    tokens = sum(np.sum(row.weights) for row in data)
    first = present = session.forward(data).logprobs
    for _ in range(PASSES):
        weighted, objective = [], 0.0
        for row, advantage, before, now in zip(data, advantages, first, present, strict=True):
            ratio = np.exp(now - before)
            plain, clipped = advantage * ratio, advantage * np.clip(ratio, 1 - CLIP, 1 + CLIP)
            objective += np.sum(np.minimum(plain, clipped) * row.weights) / tokens
            # A token's weight is the objective's derivative by its log-probability. The sign may be either.
            weighted.append(replace(row, weights=np.where(plain <= clipped, plain, 0) * row.weights / tokens))
        session.forward_backward(weighted)
        print(f"step {session.optim_step(lr=LEARNING_RATE).step}  objective {objective:.6f}")
        present = session.forward(data).logprobs
    session.export(out)
