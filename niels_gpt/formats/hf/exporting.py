"""A folder that Transformers loads with no custom code, ready to upload to the hub."""

from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import Tokenizer

from niels_gpt.common.storage import json_bytes
from niels_gpt.formats.folder import check_replaceable, replacing, write_sums
from niels_gpt.formats.hf.config import write_config
from niels_gpt.formats.hf.tokenizer_config import TEMPLATE_FILE
from niels_gpt.formats.model_card import has_learned_to_answer, model_card
from niels_gpt.formats.model_folder import HUB_ID
from niels_gpt.formats.string_templates import jinja_template, template_tokenizer
from niels_gpt.formats.weights import to_transformers, write_weights
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.folder import Run
from niels_gpt.runs.provenance import PRIVATE_TAG, TASK_FILE, holds_private_data
from niels_gpt.runs.scores import Scores
from niels_gpt.runtime.bundle import WEIGHTS_FILE
from niels_gpt.runtime.errors import UserError

TORCH_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# What the tests load exports with. Without a version of 5 or more, 4.57 urges a "fix" of the tokenizer's regex.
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
    stated = {"torch_dtype": str(kind).removeprefix("torch."), "transformers_version": TRANSFORMERS_VERSION}
    (folder / "config.json").write_bytes(json_bytes(write_config(model.config) | _ids(saved) | stated))
    write_tokenizer(saved, folder)
    weights = {name: tensor.to(kind) for name, tensor in to_transformers(model.state_dict(), model.config).items()}
    if any(bound.isinf() for tensor in weights.values() for bound in tensor.aminmax()):
        raise UserError(f"Some of this model's weights are too large for {dtype}. Use --dtype bf16 or f32.")
    write_weights(folder, weights, {"format": "pt"})


def write_tokenizer(saved: SavedModel, folder: Path) -> None:
    """With the chat template, and where generation stops."""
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
    """The model's own, but never the stop id: the usual collators take no loss on whatever pads."""
    chat, pieces = saved.tokenizer.chat_format, saved.tokenizer.runtime
    own = pieces.token_to_id(saved.base["pad_token"]) if saved.base and "pad_token" in saved.base else None
    if own not in (None, chat.stop_id):
        return own
    written = [*chat.start, *(part for side in (chat.before, chat.after) for parts in side.values() for part in parts)]
    free = [token for token in chat.control_ids if token not in (*written, _end_id(saved))]
    named = [token for token in free if "pad" in str(pieces.id_to_token(token)).lower()]
    return [*named, *free, chat.document_end][0]


def _end_id(saved: SavedModel) -> int:
    """A base model stops where a document ends. From that, an import sees that it has yet to learn its template."""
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
