"""Opens a Transformers folder. No code of the folder's is run."""

import copy
import json
import math
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
import torch.nn.functional as F

from niels_gpt.formats.architectures import OtherFamilyError, architecture_of, read_config
from niels_gpt.formats.hf.adapter import Adapter
from niels_gpt.formats.hf.tokenizer import TokenizerConfig, import_tokenizer
from niels_gpt.formats.model_folder import ModelFolder
from niels_gpt.formats.weights import (
    EMBEDDING,
    HEAD,
    StoredWeights,
    check_is_there,
    from_transformers,
    transformers_shapes,
)
from niels_gpt.other_families import TransformersModel, empty_network, library, our_config, their_config
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.probe import SHORT, evaluating, fixed_ids, is_close
from niels_gpt.runtime.errors import UserError, read_json_object
from niels_gpt.runtime.model import GPT, shape_mismatch

# Weights with at least this RMS over sqrt(width) bear the default learning rate. SmolLM2 has 0.008.
FULL_LR_SIZE = 0.0025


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

    end_ids = _end_ids(folder_with("generation_config.json"), values.get("text_config", {}) | values)
    tokenizer_folder, rows = folder_with("tokenizer_config.json"), family.rows
    stated = TokenizerConfig.read(tokenizer_folder, family.tokenizer_class)
    tokenizer, untrained_ids = import_tokenizer(tokenizer_folder, stated, end_ids, None if adapter else rows, thinking)
    if not adapter and not set(range(rows, tokenizer.vocab_size)) <= set(untrained_ids):
        raise UserError(
            f"{folder.path}: the tokenizer has {tokenizer.vocab_size} tokens and the model only {rows}. "
            "Use the tokenizer that the model was trained with."
        )
    model = family.load(tokenizer.vocab_size, adapter)
    base = folder.credit()
    if stated.pad_token:
        base["pad_token"] = stated.pad_token
    if 0 < (factor := _lr_factor(model)) < 1:
        base["lr_factor"] = factor
    return SavedModel(model, tokenizer, base, untrained_ids=untrained_ids)


class OurFamily:
    """What a `config.json` says about a model that `GPT` computes, before its weights are fetched."""

    def __init__(self, values: dict[str, Any], folder: ModelFolder) -> None:
        self.folder, self.config = folder, read_config(values, folder.path / "config.json")
        self.shapes = transformers_shapes(self.config)
        self.rows, self.parameters = self.config.vocab_size, sum(map(math.prod, self.shapes.values()))
        self.tokenizer_class = architecture_of(self.config).tokenizer_class

    def load(self, tokens: int, adapter: Adapter | None) -> GPT:
        """Read the weights, give the embedding a row for each of the `tokens`, and merge an adapter in."""
        weights = self.folder.transformers_weights(self.config)
        if mismatch := shape_mismatch(weights, self.shapes):
            raise UserError(
                f"{self.folder.path} is not the plain model that its config.json describes: {mismatch}. "
                "Download it again, or choose another model."
            )
        if adapter:
            _add_rows(weights, tokens)  # it may have trained those
            adapter.merge_into(weights, self.config.tie_embeddings)
        _add_rows(weights, tokens)
        config = replace(self.config, vocab_size=len(weights[EMBEDDING]), tie_embeddings=HEAD not in weights)
        return GPT.from_weights(config, from_transformers(weights, config), self.folder.path, own=True)


class OtherFamily:
    """What a `config.json` says about a model that only Transformers computes, before its weights are fetched."""

    def __init__(self, values: dict[str, Any], folder: ModelFolder, reason: UserError) -> None:
        """`reason` is why our own model cannot stand for it."""
        transformers = library("transformers", reason)
        self.folder, self.config = folder, their_config(json.dumps(values))
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UserError(f"{folder.path}: {self.config.model_type} is no causal language model. Choose another.")
        self.rows: int = self.config.get_text_config().vocab_size
        names = library("transformers.models.auto.tokenization_auto").TOKENIZER_MAPPING_NAMES
        self.tokenizer_class = names.get(self.config.model_type)
        with torch.device("meta"):
            self.parameters = sum(map(torch.numel, empty_network(copy.deepcopy(self.config)).parameters()))

    def load(self, tokens: int, adapter: Adapter | None) -> TransformersModel:
        """Read the weights, give the embedding a row for each of the `tokens`, and merge an adapter in."""
        folder = self.folder.path
        for name in self.folder.fetch_weights():
            check_is_there(folder / name)
        options = {"trust_remote_code": False, "use_safetensors": True, "output_loading_info": True}
        network, found = library("transformers").AutoModelForCausalLM.from_pretrained(
            folder, config=self.config, dtype=torch.float32, **options
        )
        if missing := found["missing_keys"]:
            raise UserError(f"{folder} lacks {min(missing)}. Choose a causal language model, or download it again.")
        if (rows := len(network.get_input_embeddings().weight)) < tokens:
            with torch.no_grad(), torch.random.fork_rng([]):
                network.resize_token_embeddings(tokens, mean_resizing=False)
                for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
                    layer.weight[rows:] = layer.weight[:rows].mean(0)
        if adapter:
            network = adapter.merge_with_peft(network)
        model = TransformersModel(our_config(network), network.requires_grad_()).eval()
        self._check(model)
        return model

    def _check(self, model: TransformersModel) -> None:
        """Require that our losses see the model's own logits, and that no position sees a later one."""
        ids = fixed_ids(model.config, min(SHORT, model.config.max_seq_len))
        with evaluating(model):
            logits, half = model(ids), ids.size(1) // 2
            if not is_close(model(ids[:, :half]), logits[:, :half]):
                problem = "is not causal: its logits depend on later tokens"
            elif not is_close(model.finish_logits(F.linear(model.hidden_states(ids), model.lm_head.weight)), logits):
                problem = "changes its logits in a way that niels-gpt does not know"
            else:
                return
        raise UserError(f"{self.folder.path}: the model {problem}. Choose another model.")


def _lr_factor(model: GPT) -> float:
    """Return the learning rate's factor for these weights. An Adam step changes a layer by lr * sqrt(width) / RMS."""
    matrices = [weight.detach() for weight in model.blocks.parameters() if weight.dim() == 2]
    size = median(weight.norm().item() / weight.numel() ** 0.5 for weight in matrices)
    return float(f"{size / model.config.d_model**0.5 / FULL_LR_SIZE:.2g}")


def _check_memory(parameters: int, folder: ModelFolder) -> None:
    needed, memory = 4 * parameters, psutil.virtual_memory().total
    if needed > memory:
        raise UserError(
            f"{folder.hub_id or folder.path} takes {needed / 2**30:,.1f} GiB in FP32, and this machine has "
            f"{memory / 2**30:,.1f} GiB of memory. Choose a smaller model."
        )


def _end_ids(folder: Path, config: dict[str, Any]) -> list[int]:
    """Return the ids at which the model stops, according to its generation config and its `config`."""
    file, ids = folder / "generation_config.json", list[Any]()
    for values in (read_json_object(file) if file.exists() else {}, config):
        stated = values.get("eos_token_id")
        ids += stated if isinstance(stated, list) else [stated]
    return [token for token in ids if isinstance(token, int)]


def _add_rows(weights: StoredWeights, vocab_size: int) -> None:
    """Grow the embedding and the head by rows that are the mean of the others, which plain text hardly notices."""
    for name in weights.keys() & {EMBEDDING, HEAD}:
        if len(weights[name]) < vocab_size:
            rows = weights[name].float()
            weights[name] = torch.cat([rows, rows.mean(dim=0).expand(vocab_size - len(rows), -1)])
