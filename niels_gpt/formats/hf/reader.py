"""Opens a Transformers folder and merges a PEFT adapter into it. No code of the folder's is run."""

import math
import re
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from torch import Tensor

from niels_gpt.formats.architectures import OtherFamilyError, architecture_of, read_config
from niels_gpt.formats.hf.other_families import OtherFamily
from niels_gpt.formats.hf.tokenizer import TokenizerConfig, import_tokenizer
from niels_gpt.formats.model_folder import ModelFolder
from niels_gpt.formats.weights import (
    EMBEDDING,
    HEAD,
    StoredWeights,
    from_transformers,
    map_weights,
    transformers_shapes,
)
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, read_json_object
from niels_gpt.runtime.model import GPT

# Weights with at least this RMS over sqrt(width) bear the default learning rate. SmolLM2 has 0.008.
FULL_LR_SIZE = 0.0025

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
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


class Adapter:
    """The folder of a PEFT adapter. Anything but a plain LoRA is refused."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.values = folder, read_json_object(folder / ADAPTER_CONFIG)
        for key, harmless in _PLAIN.items():
            if self.values.get(key) not in (None, *harmless):
                raise self._unsupported(f"{key} is {self.values[key]!r:.100}")

    def merge_into(self, weights: StoredWeights, tied: bool) -> None:
        """Merge the adapter into weights of Transformers. `tied` ones gain a head only if it comes to differ."""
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
        (down, up), weight = (stored.pop(name).float() for name in names), weight.T if is_embedding else weight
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


class OurFamily:
    """What a `config.json` says about a model that `GPT` computes, before its weights are fetched."""

    def __init__(self, values: dict[str, Any], folder: ModelFolder) -> None:
        self.folder, self.config = folder, read_config(values, folder.path / "config.json")
        self.shapes = transformers_shapes(self.config)
        self.rows, self.parameters = self.config.vocab_size, sum(map(math.prod, self.shapes.values()))
        self.tokenizer_class = architecture_of(self.config).tokenizer_class

    def load(self, tokens: int, adapter: Adapter | None) -> GPT:
        """Read the weights, give the embedding a row for each of the `tokens`, and merge an adapter in."""
        weights = stored_tensors(self.folder, self.config)
        _check_shapes(weights, self.shapes, self.folder.path)
        if adapter:
            _add_rows(weights, tokens)  # it may have trained those
            adapter.merge_into(weights, self.config.tie_embeddings)
        _add_rows(weights, tokens)
        config = replace(self.config, vocab_size=len(weights[EMBEDDING]), tie_embeddings=HEAD not in weights)
        return GPT.from_weights(config, from_transformers(weights, config), self.folder.path, own=True)


def import_transformers(
    folder: ModelFolder, values: dict[str, Any], adapter: Adapter | None, thinking: bool | None
) -> SavedModel:
    """Open the model whose `config.json` holds `values`. All else is checked before the weights are fetched."""
    family: OurFamily | OtherFamily
    try:
        family = OurFamily(values, folder)
    except OtherFamilyError as reason:
        family = OtherFamily(values, folder, reason)
    _check_memory(family.parameters, folder)

    def folder_with(name: str) -> Path:
        """Return the folder to read a file from. An adapter's own file wins over its base's."""
        return adapter.folder if adapter and (adapter.folder / name).exists() else folder.path

    end_ids, rows = _end_ids(folder_with("generation_config.json"), values.get("text_config", {}) | values), family.rows
    tokenizer, untrained_ids = import_tokenizer(
        folder_with("tokenizer_config.json"), end_ids, None if adapter else rows, family.tokenizer_class, thinking
    )
    if not adapter and not set(range(rows, tokenizer.vocab_size)) <= set(untrained_ids):
        raise UserError(
            f"{folder.path}: the tokenizer has {tokenizer.vocab_size} tokens and the model only {rows}. "
            "Use the tokenizer that the model was trained with."
        )
    model = family.load(tokenizer.vocab_size, adapter)
    base = folder.credit()
    if padding := TokenizerConfig.read(folder_with("tokenizer_config.json")).pad_token:
        base["pad_token"] = padding
    if 0 < (factor := _lr_factor(model)) < 1:
        base["lr_factor"] = factor
    return SavedModel(model, tokenizer, base, untrained_ids=untrained_ids)


def _lr_factor(model: GPT) -> float:
    """Return the learning rate's factor for these weights. An Adam step changes a layer by lr * sqrt(width) / RMS."""
    matrices = [weight.detach() for weight in model.blocks.parameters() if weight.dim() == 2]
    size = median(weight.norm().item() / weight.numel() ** 0.5 for weight in matrices)
    return float(f"{size / model.config.d_model**0.5 / FULL_LR_SIZE:.2g}")


def stored_tensors(folder: ModelFolder, config: ModelConfig) -> StoredWeights:
    return map_weights(folder.path, folder.fetch_weights(), (EMBEDDING, HEAD) if config.tie_embeddings else None)


def _check_memory(parameters: int, folder: ModelFolder) -> None:
    needed, memory = 4 * parameters, psutil.virtual_memory().total
    if needed > memory:
        raise UserError(
            f"{folder.hub_id or folder.path} takes {needed / 2**30:,.1f} GiB in FP32, and this machine has "
            f"{memory / 2**30:,.1f} GiB of memory. Choose a smaller model."
        )


def _end_ids(folder: Path, config: dict[str, Any]) -> list[int]:
    generation = folder / "generation_config.json"
    stated = [
        file.get("eos_token_id") for file in (read_json_object(generation) if generation.exists() else {}, config)
    ]
    return [token for ids in stated for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]


def _check_shapes(weights: StoredWeights, wanted: dict[str, list[int]], folder: Path) -> None:
    for name in sorted(wanted.keys() | weights.keys()):
        found, due = list(weights[name].shape) if name in weights else "absent", wanted.get(name, "absent")
        if found != due:
            raise UserError(
                f"{folder} is not the plain model that its config.json describes: "
                f"{name} is {found} but should be {due}. Download it again, or choose another model."
            )


def _add_rows(weights: StoredWeights, vocab_size: int) -> None:
    """Grow the embedding and the head by rows that are the mean of the others, which plain text hardly notices."""
    for name in weights.keys() & {EMBEDDING, HEAD}:
        if len(weights[name]) < vocab_size:
            rows = weights[name].float()
            weights[name] = torch.cat([rows, rows.mean(dim=0).expand(vocab_size - len(rows), -1)])
