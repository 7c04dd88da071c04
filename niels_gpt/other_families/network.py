"""Building Transformers' own model, without any code or pickle that its folder brings."""

import json
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError

INSTALL = "pip install 'niels-gpt[transformers]'"
# With these, or with a private key, a config would choose code to download and run, or other files to read.
UNSAFE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "transformers_weights", "custom_pipelines")


def library(name: str, reason: object = "This model is of a family that niels-gpt does not compute itself.") -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UserError(f"{reason} To run it through Transformers: {INSTALL}") from None


def their_config(definition: str) -> Any:
    """Return Transformers' config for the text of a `config.json`."""
    values = json.loads(definition, object_hook=_without_unsafe_keys)
    if values.get("quantization_config"):
        raise UserError("The model has quantized weights (quantization_config). Choose one in F32, F16 or BF16.")
    transformers = library("transformers")
    if values.get("model_type") not in list(transformers.CONFIG_MAPPING):
        raise UserError(
            f"Transformers {transformers.__version__} has no model_type {values.get('model_type')!r:.100}, and a "
            "model's own code is never run. Upgrade Transformers, or choose another model."
        )
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(values))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_unsafe_keys(values: dict[str, Any]) -> dict[str, Any]:
    unsafe = [key for key in values if key in UNSAFE_KEYS or (key.startswith("_") and key != "__float__")]
    return {key: value for key, value in values.items() if key not in unsafe}


def empty_network(config: Any) -> Any:
    """Return a causal language model in FP32 whose weights have yet to be loaded."""
    with library("transformers.initialization").no_init_weights(), torch.random.fork_rng([]):
        network = library("transformers").AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, dtype=torch.float32
        )
    network.tie_weights()
    return network


def our_config(network: Any) -> ModelConfig:
    """Return a config that holds Transformers' one. Its shape is that of a similar Llama, for estimates of time."""
    text, (rows, width) = network.config.get_text_config(), network.get_output_embeddings().weight.shape

    def size(key: str, default: int) -> int:
        return value if type(value := getattr(text, key, None)) is int and value > 0 else default

    heads = size("num_attention_heads", 1)
    values = json.loads(network.config.to_json_string(use_diff=False), object_hook=_without_unsafe_keys)
    return ModelConfig(
        vocab_size=rows,
        n_layers=size("num_hidden_layers", 1),
        d_model=width,
        n_heads=heads,
        n_kv_heads=heads,
        head_dim=max(2, width // heads // 2 * 2),
        d_ff=size("intermediate_size", 8 * width // 3),
        max_seq_len=size("max_position_embeddings", 2048),
        tie_embeddings=network.get_output_embeddings().weight is network.get_input_embeddings().weight,
        transformers=json.dumps(values, sort_keys=True),
    )
