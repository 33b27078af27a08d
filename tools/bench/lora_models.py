"""Sets a model of random weights up for LoRA with each peer: in bf16, all on the GPU, and without recomputation."""

import inspect
import itertools
import os
import tempfile
from collections.abc import Callable
from typing import Any

# From a row of chats on the GPU, their lengths, and the whole step's count of targets, to the row's share of the loss.
Loss = Callable[[dict[str, Any], list[int], int], Any]
RANK = 16
ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def random_model(folder: str) -> Any:
    import torch
    import transformers

    auto: Any = transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        return auto.from_config(transformers.AutoConfig.from_pretrained(folder, use_cache=False), dtype=torch.bfloat16)


def packed_attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, *, scaling: float, starts: Any, longest: int, **_: Any
) -> tuple[Any, None]:
    """PyTorch's own copy of FlashAttention-2, which keeps chats apart as the flash-attn package would."""
    import torch

    by_token = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
    output = torch.ops.aten._flash_attention_forward(
        *by_token, starts, starts, longest, longest, 0.0, is_causal=True, return_debug_mask=False, scale=scaling
    )[0]
    return output.unsqueeze(0), None


def with_liger(folder: str, seq_len: int) -> tuple[Any, Loss]:
    import peft
    import torch
    import transformers
    from liger_kernel.transformers import _apply_liger_kernel  # type: ignore[import-not-found, unused-ignore]

    _apply_liger_kernel(transformers.AutoConfig.from_pretrained(folder).model_type)
    transformers.AttentionInterface.register("packed", packed_attention)
    model = random_model(folder)
    model.set_attn_implementation("packed")
    # Adapters in bf16 are PEFT's fastest: for its default of fp32 it casts the input of every adapted product.
    adapters = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=ADAPTED)
    model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False).train()

    def loss(row: dict[str, Any], lengths: list[int], targets: int) -> Any:
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to("cuda", non_blocking=True)
        # The loss's default chunks are so short that reading the head's weights takes longer than the products.
        return model(**row, starts=starts, longest=max(lengths), num_items_in_batch=targets, chunk_mem_const=8).loss

    return model, loss


def allow_grouped_heads_in_varlen_attention() -> None:
    """Lets Unsloth take the path for packed rows that it takes from PyTorch 2.12 on.

    The kernel of 2.11 takes grouped heads too, but its function lacks the argument that Unsloth looks for. Unsloth
    would then need flash-attn or xformers, or else call attention once for each chat.
    """
    from torch.nn.attention import varlen

    plain = varlen.varlen_attn

    def grouped(*args: Any, scale: float | None, window_size: tuple[int, int], enable_gqa: bool) -> Any:
        return plain(*args, scale=scale, window_size=window_size)

    if "enable_gqa" not in inspect.signature(plain).parameters:
        varlen.varlen_attn = grouped


def save_tokenizer(folder: str) -> None:
    """Unsloth loads no model without one, though the chats are tokens already."""
    import tokenizers
    import transformers

    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(special.values())}, unk_token="<unk>")
    fast: Any = transformers.PreTrainedTokenizerFast
    fast(tokenizer_object=tokenizers.Tokenizer(words), **special).save_pretrained(folder)


def with_unsloth(folder: str, seq_len: int) -> tuple[Any, Loss]:
    os.environ["HF_HUB_OFFLINE"] = "1"  # Or it reports usage statistics.
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", f"{tempfile.gettempdir()}/unsloth_compiled_cache")
    allow_grouped_heads_in_varlen_attention()
    import torch
    from unsloth import FastLanguageModel  # type: ignore[import-not-found, unused-ignore]

    with tempfile.TemporaryDirectory() as saved:
        random_model(folder).save_pretrained(saved, max_shard_size="2GB")
        save_tokenizer(saved)
        torch.cuda.empty_cache()
        model, _ = FastLanguageModel.from_pretrained(
            saved, max_seq_length=seq_len, dtype=torch.bfloat16, load_in_4bit=False, use_gradient_checkpointing=False
        )
    model = FastLanguageModel.get_peft_model(
        model, r=RANK, lora_alpha=RANK, target_modules=ADAPTED, use_gradient_checkpointing=False
    )
    FastLanguageModel.for_training(model, use_gradient_checkpointing=False)

    def loss(row: dict[str, Any], lengths: list[int], targets: int) -> Any:
        # What its trainer passes for rows without padding. A count that is no tensor could be compiled in.
        packed = torch.tensor(lengths, dtype=torch.int32)
        count = torch.tensor(targets).to("cuda", non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            return model(**row, packed_seq_lengths=packed, num_items_in_batch=count).loss

    return model, loss


# A peer's name: the package that it needs, and how it sets a model up.
LORA_PEERS = {
    "liger": ("liger_kernel", with_liger),
    "unsloth": ("unsloth", with_unsloth),
}
