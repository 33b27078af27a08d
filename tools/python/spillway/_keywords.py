"""The keywords of Session and train, for type checkers. scripts/write_keywords.py writes this file."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

Text = str | os.PathLike[str]


class SessionKeywords(TypedDict, total=False):
    revision: Text | None
    from_scratch: bool | None
    freeze: Text | Sequence[Text] | None
    chat_template: Text | None
    seq_len: int | None
    batch: int | None
    seed: int | None
    lora_rank: int | None
    lora_alpha: float | None
    base_dtype: Literal["nf4", "fp8"] | None
    lora_target: Text | Sequence[Text] | None
    lora_rslora: bool | None
    lora_dropout: float | None
    lora_modules_to_save: Text | Sequence[Text] | None
    export_dtype: Literal["bf16", "fp16", "fp32"] | None
    no_save_optimizer: bool | None
    no_load_optimizer: bool | None
    init_from: Text | None
    allow_change: Text | Sequence[Text] | None
    balance_loss: float | None
    optimizer: Literal["adamw", "sgd"] | None
    lr: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_eps: float | None
    weight_decay: float | None
    max_grad_norm: float | None
    norm_type: float | None
    precision: Literal["bf16", "fp16", "fp32"] | None
    grad_dtype: Literal["bf16", "fp16", "fp32"] | None
    matmul: Literal["wide", "fp8"] | None
    loss_scale: float | None
    no_master_weights: bool | None
    moments: Literal["fp32", "bf16", "int8"] | None
    deterministic: bool | None
    device: Literal["cuda", "cpu"] | None
    gpu_memory: int | str | None
    host_memory: int | str | None
    placement: Literal["auto", "static"] | None
    offload_optim_frac: float | None
    offload_param_frac: float | None
    shard_param_frac: float | None
    offload_dir: Text | None
    offload_disk_frac: float | None
    disk_space: int | str | None
    disk_read_rate: int | str | None
    disk_write_rate: int | str | None
    keep_gathered: bool | None
    micro_batch: int | None
    layer_major: int | None
    recompute: Literal["auto", "none", "all"] | None
    prefetch: int | None
    chunk_size: int | None
    chunk_search_range: int | None
    chunk_search_interval: int | None
    chunk_search_min: int | None
    nproc: int | None
    zero: int | None
    tp: int | None
    sequence_parallel: bool | None
    pp: int | None
    ep: int | None
    timeout: float | None


class TrainKeywords(SessionKeywords, total=False):
    data: Text | Sequence[Text] | None
    random_data: bool | None
    no_pack: bool | None
    no_shuffle: bool | None
    no_merge: bool | None
    merge: bool | None
    out: Text | None
    steps: int | None
    epochs: float | None
    overwrite: bool | None
    track: Literal["wandb", "mlflow"] | Sequence[Literal["wandb", "mlflow"]] | None
    no_save: bool | None
    save_every: int | None
    save_minutes: float | None
    keep_last: int | None
    stop_after: int | None
    no_background_save: bool | None
    require_checkpoint: bool | None
    eval_data: Text | Sequence[Text] | None
    eval_split: float | None
    eval_every: int | None
    keep_best: bool | None
    loss: Literal["cross-entropy", "dpo"] | None
    dpo_beta: float | None
    lr_schedule: Literal["constant", "linear", "cosine"] | None
    warmup: float | str | None
