"""What `gpu.py` compares with: a random model of SmolLM2-135M's shape, under Transformers and PEFT."""

import time
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
TINY = {"vocab_size": 512, "hidden_size": 72, "intermediate_size": 128, "num_hidden_layers": 2}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def save_random_model(folder: Path, tiny: bool) -> Path:
    """Its tokenizer makes a token of each byte. Pairs of bytes only fill up the vocabulary."""
    shape: dict[str, Any] = TINY if tiny else SMOLLM2
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = islice([*SPECIAL_TOKENS, *alphabet, *map("".join, product(alphabet, repeat=2))], shape["vocab_size"])
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHATML, eos_token="<|im_end|>")
    wrapped.save_pretrained(folder)

    torch.manual_seed(0)
    config = LlamaConfig(**shape, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def training_speed(folder: Path, batches: list[Any], lora_rank: int | None, device: str, precision: str) -> float:
    """Return the tokens a second of a plain training loop. The first half of the batches only warms it up."""
    dtype = DTYPES[precision]
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype if lora_rank else torch.float32)
    if lora_rank:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=lora_rank, target_modules="all-linear"))
    model.to(device).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer.apply_chat_template(chats, return_dict=False, return_tensors="pt") for chats in batches]

    def tokens_per_second(steps: list[torch.Tensor]) -> float:
        started = time.perf_counter()
        for ids in steps:
            ids = ids.to(device, non_blocking=True)
            with torch.autocast(device, dtype, enabled=precision != "fp32"):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        return sum(ids.numel() for ids in steps) / (time.perf_counter() - started)

    tokens_per_second(inputs[: len(inputs) // 2])
    return tokens_per_second(inputs[len(inputs) // 2 :])


def decoding_speed(folder: Path, prompt: list[int], tokens: int, device: str, precision: str) -> float:
    """Return the tokens a second of a greedy answer, after one to warm up."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[precision])
    model.to(device)
    ids = torch.tensor([prompt], device=device)
    for _ in range(2):
        started = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, eos_token_id=None).tolist()
    return tokens / (time.perf_counter() - started)
