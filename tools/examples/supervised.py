"""Fine-tunes a model on chats, in a loop of its own.

Usage: supervised.py MODEL CHATS.jsonl OUT
"""

import json
import random
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import spillway

EPOCHS = 3
BATCH = 8
LEARNING_RATE = 1e-4

model, chats_file, out = sys.argv[1:]
chats = [json.loads(line) for line in Path(chats_file).read_text(encoding="utf-8").splitlines()]

with spillway.Session(model, chats=chats, lora_rank=16, batch=BATCH) as session:
    data = session.datums(chats)  # The weight is 1 on the assistant's tokens, and 0 on the rest.
    for epoch in range(EPOCHS):
        random.Random(epoch).shuffle(data)
        for first in range(0, len(data), BATCH):
            batch = data[first : first + BATCH]
            targets = sum(np.sum(row.weights) for row in batch)
            mean = [replace(row, weights=np.divide(row.weights, targets)) for row in batch]
            loss = session.forward_backward(mean).loss
            step = session.optim_step(lr=LEARNING_RATE)
            print(f"step {step.step}  loss {loss:.4f}  gradient norm {step.grad_norm:.3f}")
    session.export(out)
