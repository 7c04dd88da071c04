"""PEFT's LoRA adapters: merging one into its base model, and writing a LoRA run as one."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from niels_gpt.common.console import log
from niels_gpt.common.storage import json_bytes
from niels_gpt.formats.hf.writer import write_model, write_readme, write_tokenizer
from niels_gpt.formats.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_folder
from niels_gpt.formats.weights import (
    EMBEDDING,
    HEAD,
    StoredWeights,
    check_is_there,
    map_weights,
    tensor_map,
    to_transformers,
)
from niels_gpt.other_families import TransformersModel, library
from niels_gpt.runs.checkpoint import SavedModel, model_weights, read_checkpoint, settings_of
from niels_gpt.runtime.errors import UserError, read_json_object
from niels_gpt.runtime.model import GPT

PREFIX, TOKEN_ROWS = "base_model.model.", "token_adapter.trainable_tokens_delta"
_PEFT_WRAPPERS = re.compile(r"(token_adapter\.)?base_layer\.|modules_to_save\.")

# Keys that change the base or what is computed, without a tensor to show it, and their harmless values besides null.
_PLAIN: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "revision": ["main"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
    **{key: [False, []] for key in ("alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora")},
    **{key: [] for key in ("use_bdlora", "arrow_config", "kasa_config")},
}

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


class Adapter:
    """The folder of a PEFT adapter. Anything but a plain LoRA is refused."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.values = folder, read_json_object(folder / ADAPTER_CONFIG)
        for key, harmless in _PLAIN.items():
            if self.values.get(key) not in (None, *harmless):
                raise self._unsupported(f"{key} is {self.values[key]!r:.100}")

    def merge_with_peft(self, network: Any) -> Any:
        """Merge the adapter into a model of Transformers. PEFT itself only warns about tensors that fit no layer."""
        check_is_there(self.folder / ADAPTER_WEIGHTS)
        peft, folder = library("peft"), str(self.folder)
        adapted = peft.PeftModel(network, peft.PeftConfig.from_pretrained(folder))
        found = adapted.load_adapter(folder, "default", torch_device="cpu", strict_adapter_check="ignore")
        if unfit := [*found.unexpected_keys, *found.missing_keys]:
            raise UserError(
                f"{folder} does not fit its base model ({unfit[0]}). Merge it with PEFT, and give the result."
            )
        return adapted.merge_and_unload()

    def merge_into(self, weights: StoredWeights, tied: bool) -> None:
        """Merge the adapter into stored weights, without PEFT. `tied` ones gain a head only if it comes to differ."""
        found = map_weights(self.folder, [ADAPTER_WEIGHTS], None)
        stored = {_PEFT_WRAPPERS.sub("", name.removeprefix(PREFIX)): found[name] for name in found}
        stored = {name: stored[name] for name in stored if ".original_module." not in name}  # before it was trained
        weights.setdefault(HEAD, weights[EMBEDDING])
        if tied and (rows := stored.get(EMBEDDING.replace("weight", TOKEN_ROWS))) is not None:
            stored.setdefault(HEAD.replace("weight", TOKEN_ROWS), rows)
        for name in weights:
            weights[name] = stored.pop(name, weights[name])  # a layer that was trained whole, or resized
            if name.endswith(".weight"):
                weights[name] = self._merged(name.removesuffix(".weight"), weights[name], stored)
        if stored:
            raise self._unsupported(f"it holds {min(stored):.100}")
        if tied and torch.equal(weights[HEAD].float(), weights[EMBEDDING].float()):
            del weights[HEAD]

    def _merged(self, layer: str, weight: Tensor, stored: dict[str, Tensor]) -> Tensor:
        """Return the layer's weight with its adapter merged in, whose tensors are taken out of `stored`."""
        if (rows := stored.pop(f"{layer}.{TOKEN_ROWS}", None)) is not None:
            ids = self.values["trainable_token_indices"]
            if isinstance(ids, dict):  # by layer; a tied head may follow the embedding
                ids = next((ids[key] for key in ids if layer.endswith(key)), next(iter(ids.values())))
            return weight.float().index_copy(0, torch.tensor(ids), rows.float())
        is_embedding = f"{layer}.lora_embedding_A" in stored  # its matrices are those of the transposed embedding
        names = [f"{layer}.lora_embedding_{part}" if is_embedding else f"{layer}.lora_{part}.weight" for part in "AB"]
        if names[0] not in stored:
            return weight
        down, up = (stored.pop(name).float() for name in names)
        weight = weight.T if is_embedding else weight
        if weight.shape != (len(up), down.size(1)):
            raise UserError(f"{self.folder} does not fit the {layer} of its base. Check base_model_name_or_path.")
        usual, patterns = self.values["lora_alpha"], (self.values.get("alpha_pattern") or {}).items()
        alpha = next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer)), usual)
        divisor = len(down) ** 0.5 if self.values.get("use_rslora") else len(down)
        weight = weight.float().addmm(up, down, alpha=alpha / divisor)
        if (lengths := stored.pop(f"{layer}.lora_magnitude_vector", None)) is not None:  # DoRA
            weight *= (lengths / weight.norm(dim=1))[:, None]
        return weight.T.contiguous() if is_embedding else weight

    def _unsupported(self, what: str) -> UserError:
        return UserError(
            f"{self.folder} is not a plain LoRA adapter ({what}). "
            "Merge it with PEFT's merge_and_unload, and give the folder that save_pretrained then writes."
        )


def write_adapter(saved: SavedModel, path: Path, folder: Path, card: str) -> None:
    """Write the LoRA adapters of the checkpoint at `path`. `saved` is its model, with the adapters merged in."""
    checkpoint = read_checkpoint(path) if path.is_file() else {"state_dict": {}}
    if not any(".lora_" in name for name in checkpoint["state_dict"]):
        raise UserError(f"{path} has no LoRA adapters. Train with sft.lora_rank, or use --format transformers.")
    write = _write_pefts_adapter if isinstance(saved.model, TransformersModel) else _write_our_adapter
    base = write(saved, checkpoint, folder)
    write_tokenizer(saved, folder)
    write_readme(saved, folder, f"{_ADAPTER_USAGE}\n{card}", library_name="peft")
    log(f"The adapter's base is {base or 'in its folder base/'}.")


def _write_pefts_adapter(saved: SavedModel, checkpoint: dict[str, Any], folder: Path) -> None:
    """Write the adapters that PEFT made, with their base beside them."""
    origin = "The checkpoint"
    weights = model_weights(checkpoint, origin)
    model, adapted = TransformersModel.from_checkpoint(saved.model.config, weights, saved.untrained_ids, origin)
    adapted.active_peft_config.base_model_name_or_path = "base"
    adapted.save_pretrained(folder, save_embedding_layers=False)
    adapted.unload()
    write_model(replace(saved, model=model), folder / "base")


def _write_our_adapter(saved: SavedModel, checkpoint: dict[str, Any], folder: Path) -> str | None:
    """Write our adapters as PEFT's. Return the name of their base, unless that is written beside them."""
    state = {name.removeprefix("model."): tensor for name, tensor in checkpoint["state_dict"].items()}
    layers = [name.removesuffix(".lora_a") for name in state if name.endswith(".lora_a")]
    config, merged, ids = saved.model.config, saved.model.state_dict(), saved.untrained_ids

    # Q, K and V share their A, and each gets its rows of B. Two layers that Transformers stacks need twice the rank.
    tensors, ranks, names = {}, {}, tensor_map(config)
    for theirs, parts in names.items():
        ours = [part.ours.removesuffix(".weight") for part in parts]
        if ours[0] in layers:
            down = torch.cat([state[f"{layer}.lora_a"] for layer in ours])
            ups = [part.to_theirs(state[f"{layer}.lora_b"]) for layer, part in zip(ours, parts, strict=True)]
            tensors[theirs.replace("weight", "lora_A.weight")] = down
            tensors[theirs.replace("weight", "lora_B.weight")] = torch.block_diag(*ups)
            ranks[theirs.split(".")[-2]] = len(down)
    embeddings = {name: names[name][0] for name in (EMBEDDING, HEAD) if ids and name in names}
    for name, part in embeddings.items():
        tensors[name.replace("weight", TOKEN_ROWS)] = part.to_theirs(merged[part.ours][ids])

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
    save_file({PREFIX + name: tensors[name] for name in tensors}, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    if not base:
        write_model(replace(saved, model=GPT.from_weights(config, frozen, "The base", own=True)), folder / "base")
    return base


def _named_base(saved: SavedModel, init: str | None, frozen: dict[str, Tensor]) -> str | None:
    """Return `init` if it is a Transformers model that holds the `frozen` weights, apart from the trained rows."""
    if not init or not saved.base or len(saved.stages) > 1:
        return None
    try:
        stored = find_folder(init).transformers_weights(saved.model.config)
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
