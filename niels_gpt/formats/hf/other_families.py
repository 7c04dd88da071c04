"""Opening and writing a Transformers folder whose family we do not compute ourselves."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from niels_gpt.formats.model_folder import ModelFolder
from niels_gpt.formats.weights import check_is_there
from niels_gpt.other_families.model import TransformersModel
from niels_gpt.other_families.network import empty_network, library, our_config, their_config
from niels_gpt.runs.probe import SHORT, evaluating, fixed_ids, is_close
from niels_gpt.runtime.errors import UserError


class OtherFamily:
    """What a `config.json` says about such a model, before its weights are fetched."""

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

    def load(self, tokens: int, adapter: Any) -> TransformersModel:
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
            network = _with_adapter(network, adapter.folder)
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


def _with_adapter(network: Any, folder: Path) -> Any:
    """Merge a PEFT adapter in. PEFT itself only warns about tensors that fit no layer."""
    check_is_there(folder / "adapter_model.safetensors")
    peft = library("peft")
    adapted = peft.PeftModel(network, peft.PeftConfig.from_pretrained(str(folder)))
    found = adapted.load_adapter(str(folder), "default", torch_device="cpu", strict_adapter_check="ignore")
    if unfit := [*found.unexpected_keys, *found.missing_keys]:
        raise UserError(f"{folder} does not fit its base model ({unfit[0]}). Merge it with PEFT, and give the result.")
    return adapted.merge_and_unload()


def save_network(model: TransformersModel, folder: Path, dtype: torch.dtype) -> None:
    network = model.network if dtype == torch.float32 else copy.deepcopy(model.network).to(dtype)
    network.generation_config = library("transformers").GenerationConfig()  # ours is written beside the tokenizer
    network.save_pretrained(folder)
    share_weights(folder)


def share_weights(folder: Path) -> None:
    """Give the weights the permissions of a plain file, since safetensors lets only the owner read them."""
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(next(folder.glob("*config.json")), weights)
