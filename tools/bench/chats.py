"""The benchmarks' chats: random tokens in rows of log-normal lengths, whose second halves are the targets."""

import random

Chat = dict[str, list[int]]
NO_TARGET = -100


def draw_chats(seq_len: int, batch: int, steps: int) -> list[Chat]:
    """Enough for the steps however they are packed, and the same ones for every trainer."""
    draw = random.Random(0)
    chats = []
    tokens = 0
    while tokens < (steps + 2) * batch * seq_len:
        length = min(max(round(draw.lognormvariate(6.2, 0.9)), 16), seq_len)
        ids = draw.choices(range(3, 32000), k=length)
        chats.append({"input_ids": ids, "labels": [NO_TARGET] * (length // 2) + ids[length // 2 :]})
        tokens += length
    return chats


def pack(chats: list[Chat], seq_len: int) -> list[list[Chat]]:
    """Fills sequences by best fit without splitting a chat, as Spillway does."""
    sequences: list[list[Chat]] = []
    room: list[int] = []
    for chat in chats:
        length = len(chat["input_ids"])
        best = min((at for at, free in enumerate(room) if free >= length), key=room.__getitem__, default=len(room))
        if best == len(room):
            sequences.append([])
            room.append(seq_len)
        sequences[best].append(chat)
        room[best] -= length
    return sequences
