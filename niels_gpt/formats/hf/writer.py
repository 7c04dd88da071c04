"""Writes a folder that Transformers loads with no custom code, or a LoRA run as a PEFT adapter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import Tokenizer
from torch import Tensor

from niels_gpt.common.console import log
from niels_gpt.common.storage import json_bytes
from niels_gpt.formats.architectures import write_config
from niels_gpt.formats.folder import check_replaceable, replacing, write_sums
from niels_gpt.formats.hf.other_families import save_network, share_weights
from niels_gpt.formats.hf.reader import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX, TOKEN_ROWS, stored_tensors
from niels_gpt.formats.hf.tokenizer import TEMPLATE_FILE
from niels_gpt.formats.model_card import has_learned_to_answer, model_card
from niels_gpt.formats.model_folder import HUB_ID, find_folder
from niels_gpt.formats.string_templates import jinja_template, template_tokenizer
from niels_gpt.formats.weights import EMBEDDING, HEAD, tensor_map, to_transformers, write_weights
from niels_gpt.other_families.model import TransformersModel
from niels_gpt.runs.checkpoint import SavedModel, model_weights, read_checkpoint, settings_of
from niels_gpt.runs.folder import Run
from niels_gpt.runs.provenance import PRIVATE_TAG, TASK_FILE, holds_private_data
from niels_gpt.runs.scores import Scores
from niels_gpt.runtime.bundle import WEIGHTS_FILE
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT

TORCH_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# The tests load exports with this. Without a version of 5 or more, 4.57 urges a "fix" of the tokenizer's regex.
TRANSFORMERS_VERSION = "5.27.1"

_USAGE = """\
# A chat model from niels-gpt

```python
from transformers import pipeline

chat = pipeline("text-generation", "path/to/this/folder")  # or its hub id
messages = [{"role": "user", "content": "Hello!"}]
print(chat(messages, max_new_tokens=128)[0]["generated_text"][-1]["content"])
```

Transformers reads a control token wherever a message spells it. Those in `chat_template.jinja` should be kept out of
text from people whom you do not trust.
"""
_PRETRAINED_USAGE = """\
# A language model from niels-gpt

```python
from transformers import pipeline

complete = pipeline("text-generation", "path/to/this/folder")  # or its hub id
print(complete("Once upon a time", max_new_tokens=128, do_sample=True, temperature=0.8)[0]["generated_text"])
```
"""

_ADAPTER_USAGE = """\
# A LoRA adapter from niels-gpt

```python
from peft import AutoPeftModelForCausalLM
from transformers import GenerationConfig, pipeline

folder = "."  # run it in this folder
model = AutoPeftModelForCausalLM.from_pretrained(folder)
model.generation_config = GenerationConfig.from_pretrained(folder)  # the base may not stop at the end of an answer
chat = pipeline("text-generation", model, tokenizer=folder)
messages = [{"role": "user", "content": "Hello!"}]
print(chat(messages, max_new_tokens=128)[0]["generated_text"][-1]["content"])
```

Use this folder's tokenizer and chat template, which may differ from those of the base.
"""


def export_transformers(
    saved: SavedModel, out: Path, scores: Scores | None = None, run: Run | None = None, dtype: str = "f32"
) -> None:
    check_replaceable(out, "a Transformers export", {"generation_config.json", WEIGHTS_FILE})
    with replacing(out, run) as folder:
        write_model(saved, folder, dtype)
        usage = _USAGE if has_learned_to_answer(saved) else _PRETRAINED_USAGE
        write_readme(saved, folder, usage, scores, library_name="transformers")
        write_sums(folder)


def write_model(saved: SavedModel, folder: Path, dtype: str = "f32") -> None:
    model, kind = saved.model, TORCH_DTYPES[dtype]
    if isinstance(model, TransformersModel):
        _check_range([weight.to(kind) for weight in model.parameters()], dtype)
        save_network(model, folder, kind)
        return write_tokenizer(saved, folder)
    stated = {"torch_dtype": str(kind).removeprefix("torch."), "transformers_version": TRANSFORMERS_VERSION}
    (folder / "config.json").write_bytes(json_bytes(write_config(model.config) | _ids(saved) | stated))
    write_tokenizer(saved, folder)
    weights = {name: tensor.to(kind) for name, tensor in to_transformers(model.state_dict(), model.config).items()}
    _check_range(list(weights.values()), dtype)
    write_weights(folder, weights, {"format": "pt"})


def _check_range(weights: list[Tensor], dtype: str) -> None:
    if any(bound.isinf() for tensor in weights for bound in tensor.aminmax()):
        raise UserError(f"Some of this model's weights are too large for {dtype}. Use --dtype bf16 or f32.")


def round_weights(model: GPT, dtype: str) -> None:
    """Round the weights in place as a file of `dtype` does, which holds Granite's and Gemma's without multipliers."""
    if isinstance(model, TransformersModel):
        for weight in model.parameters():
            weight.data = weight.data.to(TORCH_DTYPES[dtype]).float()
        return
    weights = model.state_dict()
    for parts in tensor_map(model.config).values():
        for part in parts:
            part.copy_from_theirs(weights[part.ours], part.to_theirs(weights[part.ours]).to(TORCH_DTYPES[dtype]))


def write_tokenizer(saved: SavedModel, folder: Path) -> None:
    """Write the tokenizer, the chat template and the generation config."""
    tokenizer = template_tokenizer(saved.tokenizer)
    files = {
        "generation_config.json": json_bytes(_generation_config(saved)),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json_bytes(_tokenizer_config(saved, tokenizer)),
        TEMPLATE_FILE: jinja_template(saved.tokenizer).encode(),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)


def write_readme(saved: SavedModel, folder: Path, usage: str, scores: Scores | None, library_name: str) -> None:
    front_matter = yaml.safe_dump({"library_name": library_name, **_front_matter(saved)})
    (folder / "README.md").write_bytes(f"---\n{front_matter}---\n\n{usage}\n{model_card(saved, scores)}".encode())
    labels = saved.tokenizer.chat_format.labels  # a template cannot hold them
    if saved.task or labels:
        (folder / TASK_FILE).write_bytes(json_bytes(saved.task | ({"label_ids": labels} if labels else {})))


def _ids(saved: SavedModel) -> dict[str, int]:
    return {"bos_token_id": saved.tokenizer.chat_format.document_start, "eos_token_id": _end_id(saved)}


def _generation_config(saved: SavedModel) -> dict[str, Any]:
    # The padding id stays out of config.json, where it would freeze that row of the embedding.
    values: dict[str, Any] = {**_ids(saved), "pad_token_id": _pad_id(saved), "do_sample": False}
    own = saved.tokenizer.chat_format.own_template
    if own and len(own["end_ids"]) > 1 and has_learned_to_answer(saved):
        values["eos_token_id"] = own["end_ids"]
    return values


def _pad_id(saved: SavedModel) -> int:
    """Return the model's own padding id or a free one. If the stop id padded, collators would take no loss on it."""
    chat, tokenizer = saved.tokenizer.chat_format, saved.tokenizer.runtime
    own = tokenizer.token_to_id(saved.base["pad_token"]) if saved.base and "pad_token" in saved.base else None
    if own not in (None, chat.stop_id):
        return own
    written = [*chat.start, *(part for side in (chat.before, chat.after) for parts in side.values() for part in parts)]
    free = [token for token in chat.control_ids if token not in (*written, _end_id(saved))]
    named = [token for token in free if "pad" in str(tokenizer.id_to_token(token)).lower()]
    return [*named, *free, chat.document_end][0]


def _end_id(saved: SavedModel) -> int:
    """Return where generation stops. A base model stops at a document's end, which tells an import what it is."""
    chat = saved.tokenizer.chat_format
    return chat.stop_id if has_learned_to_answer(saved) else chat.document_end


def _tokenizer_config(saved: SavedModel, tokenizer: Tokenizer) -> dict[str, Any]:
    chat = saved.tokenizer.chat_format
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other class would rebuild the pipeline in its own way
        "bos_token": tokenizer.id_to_token(chat.document_start),
        "eos_token": tokenizer.id_to_token(_end_id(saved)),
        "pad_token": tokenizer.id_to_token(_pad_id(saved)),
        "padding_side": "left",
        "model_max_length": saved.model.config.max_seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }


def _front_matter(saved: SavedModel) -> dict[str, Any]:
    values: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["niels-gpt"]}
    if holds_private_data(saved.provenance):
        values["tags"].append(PRIVATE_TAG)
    if saved.base and HUB_ID.fullmatch(saved.base["name"]):
        values["base_model"] = saved.base["name"]
    if saved.base and (licence := saved.base["licence"]):  # the hub refuses an upload whose `license` is not its ids
        if saved.base.get("custom_licence"):
            values |= {"license": "other", "license_name": licence}
        else:
            values["license"] = licence.split(", ") if ", " in licence else licence
    return values


def export_adapter(saved: SavedModel, path: Path, out: Path, scores: Scores | None, run: Run | None) -> None:
    """Export the LoRA adapters of the checkpoint at `path`. `saved` is its model, with the adapters merged in."""
    check_replaceable(out, "a PEFT export", {ADAPTER_CONFIG, ADAPTER_WEIGHTS})
    checkpoint = read_checkpoint(path) if path.is_file() else {"state_dict": {}}
    state = {name.removeprefix("model."): tensor for name, tensor in checkpoint["state_dict"].items()}
    if not any(".lora_" in name for name in state):
        raise UserError(f"{path} has no LoRA adapters. Train with sft.lora_rank, or use --format transformers.")
    with replacing(out, run) as folder:
        write = _write_pefts_adapter if saved.model.config.transformers else _write_our_adapter
        base = write(saved, checkpoint, state, folder)
        write_readme(saved, folder, _ADAPTER_USAGE, scores, library_name="peft")
        write_sums(folder)
    log(f"The adapter's base is {base or out / 'base'}.")


def _write_pefts_adapter(saved: SavedModel, checkpoint: dict[str, Any], state: dict[str, Tensor], folder: Path) -> None:
    """Write the adapters that PEFT made, with their base beside them."""
    weights = model_weights(checkpoint, "The checkpoint")
    model, adapted = TransformersModel.from_checkpoint(
        saved.model.config, weights, saved.untrained_ids, "The checkpoint"
    )
    adapted.active_peft_config.base_model_name_or_path = "base"
    adapted.save_pretrained(folder, save_embedding_layers=False)
    share_weights(folder)
    write_tokenizer(saved, folder)
    adapted.unload()
    write_model(replace(saved, model=model), folder / "base")


def _write_our_adapter(
    saved: SavedModel, checkpoint: dict[str, Any], state: dict[str, Tensor], folder: Path
) -> str | None:
    """Write our adapters as PEFT's. Return the name of their base, unless that is written beside them."""
    layers = [name.removesuffix(".lora_a") for name in state if name.endswith(".lora_a")]
    config, merged, ids = saved.model.config, saved.model.state_dict(), saved.untrained_ids

    # Q, K and V share their A, and each gets its rows of B. Two layers that Transformers stacks need twice the rank.
    tensors, ranks, names = {}, {}, tensor_map(config)
    for theirs, parts in names.items():
        if (ours := [part.ours.removesuffix(".weight") for part in parts])[0] in layers:
            ups = [part.to_theirs(state[f"{layer}.lora_b"]) for layer, part in zip(ours, parts, strict=True)]
            down = tensors[theirs.replace("weight", "lora_A.weight")] = torch.cat([state[f"{n}.lora_a"] for n in ours])
            tensors[theirs.replace("weight", "lora_B.weight")] = torch.block_diag(*ups)
            ranks[theirs.split(".")[-2]] = len(down)
    embeddings = {name: names[name][0] for name in (EMBEDDING, HEAD) if ids and name in names}
    tensors |= {
        name.replace("weight", TOKEN_ROWS): part.to_theirs(merged[part.ours][ids]) for name, part in embeddings.items()
    }

    frozen = merged | {f"{layer}.weight": state[f"{layer}.weight"] for layer in layers}
    base = _named_base(saved, settings_of(checkpoint).init, to_transformers(frozen, config))
    rank = min(ranks.values())
    larger = {target: ranks[target] for target in ranks if ranks[target] > rank}
    values = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base or "base",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(ranks),
        **({"rank_pattern": larger, "alpha_pattern": larger} if larger else {}),
        **({"trainable_token_indices": {name.split(".")[-2]: ids for name in embeddings}} if embeddings else {}),
    }
    (folder / ADAPTER_CONFIG).write_bytes(json_bytes(values))
    write_tokenizer(saved, folder)
    write_weights(folder, {PREFIX + name: tensors[name] for name in tensors}, {"format": "pt"}, ADAPTER_WEIGHTS)
    if not base:
        (folder / "base").mkdir()
        write_model(replace(saved, model=GPT.from_weights(config, frozen, "The base", own=True)), folder / "base")
    return base


def _named_base(saved: SavedModel, init: str | None, frozen: dict[str, Tensor]) -> str | None:
    """Return `init` if it is a Transformers model that holds the `frozen` weights, apart from the trained rows."""
    if not init or not saved.base or len(saved.stages) > 1:
        return None
    try:
        stored = stored_tensors(find_folder(init), saved.model.config)
    except UserError as error:
        log(f"The base goes into the export, since {init} does not open as a Transformers model: {error}")
        return None

    def is_same(name: str) -> bool:
        ours, theirs = frozen[name], stored[name]
        if name in (EMBEDDING, HEAD):
            ours, theirs = (weight[~torch.isin(torch.arange(len(weight)), trained)] for weight in (ours, theirs))
        return torch.allclose(ours.float(), theirs.float(), rtol=1e-6, atol=1e-6)  # folding in and out rounds

    trained = torch.tensor(saved.untrained_ids)
    return init if frozen.keys() == stored.keys() and all(map(is_same, frozen)) else None
