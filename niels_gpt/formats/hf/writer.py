"""Writes a folder that Transformers loads with no custom code."""

import copy
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor

from niels_gpt.common.storage import json_bytes
from niels_gpt.formats.architectures import write_config
from niels_gpt.formats.hf.tokenizer import TEMPLATE_FILE, exported_tokenizer
from niels_gpt.formats.jinja_template import jinja_template
from niels_gpt.formats.model_card import has_learned_to_answer
from niels_gpt.formats.model_folder import HUB_ID
from niels_gpt.formats.weights import tensor_map, to_transformers
from niels_gpt.other_families import TransformersModel, library
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.provenance import PRIVATE_TAG, TASK_FILE, holds_private_data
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


def write_transformers(saved: SavedModel, folder: Path, card: str, dtype: str) -> None:
    write_model(saved, folder, dtype)
    usage = _USAGE if has_learned_to_answer(saved) else _PRETRAINED_USAGE
    write_readme(saved, folder, f"{usage}\n{card}", library_name="transformers")


def write_model(saved: SavedModel, folder: Path, dtype: str = "f32") -> None:
    """Write the config, the weights and the tokenizer."""
    model, kind = saved.model, TORCH_DTYPES[dtype]
    folder.mkdir(exist_ok=True)
    if isinstance(model, TransformersModel):
        network = model.network if dtype == "f32" else copy.deepcopy(model.network).to(kind)
        _check_range(list(network.parameters()), dtype)
        network.generation_config = library("transformers").GenerationConfig()  # ours is written with the tokenizer
        network.save_pretrained(folder)
    else:
        stated = {"torch_dtype": str(kind).removeprefix("torch."), "transformers_version": TRANSFORMERS_VERSION}
        (folder / "config.json").write_bytes(json_bytes(write_config(model.config) | _ids(saved) | stated))
        weights = {name: x.to(kind) for name, x in to_transformers(model.state_dict(), model.config).items()}
        _check_range(list(weights.values()), dtype)
        save_file(weights, folder / WEIGHTS_FILE, {"format": "pt"})
    write_tokenizer(saved, folder)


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
    tokenizer, chat = exported_tokenizer(saved.tokenizer), saved.tokenizer.chat_format
    # The padding id stays out of config.json, where it would freeze that row of the embedding.
    generation: dict[str, Any] = {**_ids(saved), "pad_token_id": _pad_id(saved), "do_sample": False}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other class would rebuild the pipeline in its own way
        "bos_token": tokenizer.id_to_token(generation["bos_token_id"]),
        "eos_token": tokenizer.id_to_token(generation["eos_token_id"]),
        "pad_token": tokenizer.id_to_token(generation["pad_token_id"]),
        "padding_side": "left",
        "model_max_length": saved.model.config.max_seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if chat.own_template and len(chat.own_template["end_ids"]) > 1 and has_learned_to_answer(saved):
        generation["eos_token_id"] = chat.own_template["end_ids"]
    (folder / "generation_config.json").write_bytes(json_bytes(generation))
    (folder / "tokenizer_config.json").write_bytes(json_bytes(config))
    (folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    (folder / TEMPLATE_FILE).write_bytes(jinja_template(saved.tokenizer).encode())


def write_readme(saved: SavedModel, folder: Path, text: str, library_name: str) -> None:
    """Write the README with the hub's front matter, and the task that the model remembers."""
    front_matter = yaml.safe_dump({"library_name": library_name, **_front_matter(saved)})
    (folder / "README.md").write_bytes(f"---\n{front_matter}---\n\n{text}".encode())
    labels = saved.tokenizer.chat_format.labels  # a template cannot hold them
    if saved.task or labels:
        (folder / TASK_FILE).write_bytes(json_bytes(saved.task | ({"label_ids": labels} if labels else {})))


def _ids(saved: SavedModel) -> dict[str, int]:
    return {"bos_token_id": saved.tokenizer.chat_format.document_start, "eos_token_id": _end_id(saved)}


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
