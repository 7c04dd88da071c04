"""The model families that niels-gpt knows, and their Transformers `config.json` to and from ours."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from niels_gpt.common.console import log
from niels_gpt.runtime.config import FAMILIES, LLAMA3_ROPE_KEYS, ModelConfig
from niels_gpt.runtime.errors import UserError

_GRANITE_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")

_KEYS = {
    "vocab_size": "vocab_size",
    "n_layers": "num_hidden_layers",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "d_ff": "intermediate_size",
    "max_seq_len": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
# Keys that change what a model computes: the feature, and the values (besides null) under which it is off.
_FEATURES: dict[str, tuple[str, list[Any]]] = {
    "num_local_experts": ("experts", [0]),
    "attention_bias": ("biases", [False]),
    "mlp_bias": ("biases", [False]),
    "hidden_act": ("an activation other than SiLU", ["silu", "swish"]),
    "hidden_activation": ("an activation other than GELU", ["gelu_pytorch_tanh"]),
    "attn_logit_softcapping": ("soft-capped logits", []),
    "final_logit_softcapping": ("soft-capped logits", []),
    "position_embedding_type": ("no RoPE", ["rope"]),
    "use_sliding_window": ("a sliding window", [False]),
    "partial_rotary_factor": ("partial rotary embeddings", [1]),
    "rope_interleaved": ("interleaved RoPE", [False]),
    "is_causal": ("attention in both directions", [True]),
    "use_bidirectional_attention": ("attention in both directions", [False]),
    "quantization_config": ("quantized weights", []),
}
_FEATURES_BY_KEY_WORD = {"mamba": "state-space layers", "state_size": "state-space layers", "experts": "experts"}
_FULL, _SLIDING = "full_attention", "sliding_attention"


class OtherFamilyError(UserError):
    """Our model cannot stand for the one that a config describes."""


@dataclass(frozen=True)
class Architecture:
    """What a Transformers `model_type` means for an import, for an export and in GGUF."""

    title: str
    transformers_class: str
    defaults: dict[str, Any]  # what Transformers assumes for a missing key, where we would assume otherwise
    qk_norm: bool = False
    multipliers: dict[str, float] = field(default_factory=dict)  # the keys that fold into the weights, with defaults
    stated: dict[str, Any] = field(default_factory=dict)  # what an export must add to its config
    tokenizer_class: str | None = None  # where a folder names none
    heads_divide_width: bool = False  # Transformers insists on it
    gguf_name: str = "llama"  # "llama" has interleaved RoPE, can scale it, and has no sliding window
    ollama_pre_tokenizer: str | None = None  # Ollama 0.24 uses this one for the family, whatever the file holds


ARCHITECTURES = {
    "llama": Architecture("Llama", "LlamaForCausalLM", {"max_position_embeddings": 2048}, heads_divide_width=True),
    "mistral": Architecture(
        "Mistral",
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": Architecture(
        "Qwen2",
        "Qwen2ForCausalLM",
        {"max_position_embeddings": 32768, "use_sliding_window": False},
        tokenizer_class="Qwen2Tokenizer",
        gguf_name="qwen2",
        ollama_pre_tokenizer="qwen2",
    ),
    "qwen3": Architecture(
        "Qwen3",
        "Qwen3ForCausalLM",
        {"max_position_embeddings": 32768, "use_sliding_window": False, "head_dim": 128},
        qk_norm=True,
        tokenizer_class="Qwen2Tokenizer",
        gguf_name="qwen3",
        ollama_pre_tokenizer="qwen2",
    ),
    "granite": Architecture(
        "Granite",
        "GraniteForCausalLM",
        {"max_position_embeddings": 2048},
        multipliers=dict.fromkeys(_GRANITE_MULTIPLIERS, 1.0),
    ),
    "granitemoehybrid": Architecture(
        "Granite 4",
        "GraniteMoeHybridForCausalLM",
        {
            "max_position_embeddings": 2048,
            "shared_intermediate_size": 1024,
            "layer_types": ["mamba"],
            "num_local_experts": 8,
            "position_embedding_type": "nope",
        },
        multipliers=dict.fromkeys(_GRANITE_MULTIPLIERS, 1.0),
        stated={
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "position_embedding_type": "rope",
            "mamba_n_heads": 1,
        },
    ),
    "gemma3_text": Architecture(
        "Gemma 3",
        "Gemma3ForCausalLM",
        {
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        qk_norm=True,
        multipliers={"query_pre_attn_scalar": 256},
        tokenizer_class="GemmaTokenizer",
        heads_divide_width=True,
        gguf_name="gemma3",
        ollama_pre_tokenizer="default",
    ),
}


def model_type_of(config: ModelConfig) -> str:
    return config.family or ("qwen3" if config.qk_norm else "llama")


def architecture_of(config: ModelConfig) -> Architecture:
    return ARCHITECTURES[model_type_of(config)]


def gguf_context_length(config: ModelConfig) -> int:
    """Return the context of a GGUF file. llama.cpp runs a Mistral as a Llama, which agrees only within its window."""
    window = config.sliding_window if config.sliding_layers and config.family == "mistral" else None
    return min(config.max_seq_len, window or config.max_seq_len)


def write_config(config: ModelConfig) -> dict[str, Any]:
    """Return Transformers' config. RoPE is under its older keys, which Transformers 4 and 5 both read."""
    family = architecture_of(config)
    if family.heads_divide_width and config.d_model % config.n_heads:
        raise UserError(
            f"Transformers takes no {family.title} whose width ({config.d_model}) is not a multiple of its heads "
            f"({config.n_heads}). Export a bundle instead."
        )
    values = {
        "architectures": [family.transformers_class],
        "model_type": model_type_of(config),
        **{theirs: getattr(config, ours) for ours, theirs in _KEYS.items()},
        "rope_theta": config.rope_theta,
        "rope_scaling": config.rope_scaling,
        "hidden_act": "silu",
        "attention_bias": False,
        "torch_dtype": "float32",
        **(config.multipliers or {}),
        **family.stated,
    }
    if config.family == "mistral":
        values["sliding_window"] = config.sliding_window
    elif config.family == "granitemoehybrid":
        values |= {"shared_intermediate_size": config.d_ff, "layer_types": ["attention"] * config.n_layers}
    elif config.family == "gemma3_text":
        del values["hidden_act"]
        sliding = config.sliding_layers or []
        values["layer_types"] = [_SLIDING if layer in sliding else _FULL for layer in range(config.n_layers)]
        values |= {"sliding_window": config.sliding_window, "rope_local_base_freq": config.sliding_theta}
    return values


def read_config(values: dict[str, Any], origin: object) -> ModelConfig:
    """Convert Transformers' config to ours, and refuse any feature that we would not compute exactly."""
    kind = str(values.get("model_type"))
    family = ARCHITECTURES.get(kind)
    if family is None:
        found = (name for key in values for word, name in _FEATURES_BY_KEY_WORD.items() if word in key and values[key])
        raise _unsupported(origin, next(found, "another architecture"), "model_type", values.get("model_type"))
    given = {key: value for key, value in values.items() if value is not None or key == "sliding_window"}
    values = {"tie_word_embeddings": False} | family.defaults | family.multipliers | given
    _refuse_features(values, family, origin)
    if values.get("auto_map"):
        log(f"The model's own code (auto_map) is not run. It opens as a plain {family.transformers_class}.")
    if kind == "granitemoehybrid":
        values["intermediate_size"] = values["shared_intermediate_size"]  # the other is that of its experts
    shape = {ours: values.get(theirs) for ours, theirs in _KEYS.items()} | {
        "family": kind if kind in FAMILIES else None,
        "qk_norm": family.qk_norm,
        "multipliers": {key: values[key] for key in family.multipliers} or None,
    }
    shape |= _gemma_rope(values, origin) if kind == "gemma3_text" else _rope(values, origin)
    try:
        config = ModelConfig.from_dict(shape, origin)
    except UserError as error:
        renamed = [f"{ours} is {theirs}" for ours, theirs in _KEYS.items() if ours != theirs and ours in str(error)]
        raise UserError(f"{error} (in that file, {' and '.join(renamed)})" if renamed else str(error)) from None
    if "sliding_window" not in family.defaults or values["sliding_window"] is None:
        return config
    period, kinds = values.get("sliding_window_pattern", math.inf), values.get("layer_types")
    layers = [n for n in range(config.n_layers) if (kinds[n] == _SLIDING if kinds else (n + 1) % period)]
    return replace(config, sliding_window=values["sliding_window"], sliding_layers=layers or None)


def _refuse_features(values: dict[str, Any], family: Architecture, origin: object) -> None:
    gemma = values["model_type"] == "gemma3_text"
    for kind in values.get("layer_types", []):
        if kind not in (_FULL, "attention") and not (kind == _SLIDING and gemma):
            feature = "state-space layers" if kind in ("mamba", "linear_attention") else "restricted attention"
            raise _unsupported(origin, feature, "layer_types", kind)
    features = dict(_FEATURES)
    if not family.defaults.keys() & {"sliding_window", "use_sliding_window"}:
        features["sliding_window"] = ("a sliding window", [None])
    del features["hidden_act" if gemma else "hidden_activation"]  # each reads only one of the two
    for key, (feature, harmless) in features.items():
        if key in values and values[key] not in harmless:
            raise _unsupported(origin, feature, key, values[key])
    # Transformers goes by `model_type` alone, and a wrapper may have renamed the class, as in FSDPLlamaForCausalLM.
    if not all(name.endswith("ForCausalLM") for name in values.get("architectures", [])):
        raise _unsupported(origin, "another head", "architectures", values["architectures"])


def _gemma_rope(values: dict[str, Any], origin: object) -> dict[str, Any]:
    """Read Gemma's RoPE settings, in which the sliding layers have a base frequency of their own."""
    stated = values.get("rope_parameters", {})
    full = _rope(values | {"rope_parameters": stated.get(_FULL) or {}}, origin, scales=False)
    local = {"rope_theta": values["rope_local_base_freq"], "rope_parameters": stated.get(_SLIDING) or {}}
    return full | {"sliding_theta": _rope(local, origin, scales=False)["rope_theta"]}


def _rope(values: dict[str, Any], origin: object, scales: bool = True) -> dict[str, Any]:
    key = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
    stated = values.get(key, {})
    if any(isinstance(value, dict) for value in stated.values()):
        raise _unsupported(origin, "an unknown RoPE scaling", key, stated)
    if stated.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported(origin, "partial rotary embeddings", key, stated)
    rope = {"rope_theta": stated.get("rope_theta", values.get("rope_theta"))}
    kind = stated.get("rope_type", stated.get("type", "default"))
    if kind == "default":
        return rope
    if kind != "llama3" or not scales:
        raise _unsupported(origin, f"the RoPE scaling {kind!r:.40}", key, stated)
    original = "original_max_position_embeddings"
    stated = stated | {original: values.get(original, stated.get(original, values["max_position_embeddings"]))}
    return rope | {"rope_scaling": {"rope_type": kind, **{name: stated.get(name) for name in LLAMA3_ROPE_KEYS}}}


def _unsupported(origin: object, feature: str, key: str, value: Any) -> UserError:
    if key in ("architectures", "quantization_config"):  # Transformers would not help
        return UserError(f"{origin}: the model uses {feature} ({key} is {value!r:.120}). Choose another model.")
    return OtherFamilyError(
        f"{origin}: the model uses {feature} ({key} is {value!r:.120}), which niels-gpt does not compute itself."
    )
