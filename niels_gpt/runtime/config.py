"""The model's shape, as `config.json` holds it."""

from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any

from .errors import UserError, check_format_version

FORMAT_VERSION = 1
LLAMA3_ROPE_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
FAMILIES = ("qwen2", "mistral", "granite", "granitemoehybrid", "gemma3_text")  # besides Llama and Qwen3
# Only imported models, changed models and bundles have these keys; no setting does.
IMPORTED_KEYS = (
    *("family", "sliding_window", "sliding_layers", "sliding_theta", "multipliers"),
    *("max_new_tokens", "model_code", "transformers"),
)
SMALLEST, LARGEST = 1e-20, 1e20  # bounds on the keys that are floats; beyond them, FP32 gives infinities
LIMITS = {
    "vocab_size": 2**22,
    "n_layers": 2**10,
    "d_model": 2**16,
    "n_heads": 2**10,
    "n_kv_heads": 2**10,
    "d_ff": 2**18,
    "max_seq_len": 2**24,
    "head_dim": 2**12,
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    n_layers: int
    d_model: int
    n_heads: int
    n_kv_heads: int
    d_ff: int
    max_seq_len: int
    head_dim: int
    dropout: float = 0.0
    tie_embeddings: bool = True
    rope_theta: float = 10_000.0
    rope_pct: float = 1.0
    norm_eps: float = 1e-6
    qk_norm: bool = False
    rope_scaling: dict[str, Any] | None = None
    family: str | None = None  # Transformers' `model_type`
    sliding_window: int | None = None  # how many keys a query sees in the `sliding_layers`, its own among them
    sliding_layers: list[int] | None = None
    sliding_theta: float | None = None  # their RoPE base, if they have their own
    multipliers: dict[str, float] | None = None  # folded into the weights already; an export takes them out again
    max_new_tokens: int | None = None  # the highest cap that a bundle accepts, if it is not 384
    model_code: str | None = None  # the name of the file whose `modify` has changed the model. It is never opened
    transformers: str | None = None  # the `config.json` of a model that only Transformers computes

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            _require(type(value) is int and 1 <= value <= limit, f"{name} must be 1..{limit}, not {value!r:.40}")
        for name in ("tie_embeddings", "qk_norm"):
            _require(type(getattr(self, name)) is bool, f"{name} must be true or false")
        for name in ("rope_theta", "norm_eps"):
            _require(_is_positive(getattr(self, name)), f"{name} must be a positive number, {SMALLEST}..{LARGEST}")
        _require(type(self.dropout) in (int, float) and 0 <= self.dropout < 1, "dropout must be from 0 to below 1")
        _require(self.rope_pct == 1.0, "rope_pct must be 1.0: partial rotary embeddings are not supported")
        _require(self.head_dim % 2 == 0, f"head_dim ({self.head_dim}) must be even, since RoPE rotates pairs")
        _require(
            self.n_heads % self.n_kv_heads == 0,
            f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads})",
        )
        _require(
            self.rope_scaling is None or _is_llama3_scaling(self.rope_scaling),
            f"rope_scaling must be null, or have rope_type 'llama3' and positive {', '.join(LLAMA3_ROPE_KEYS)}",
        )
        _require(
            self.max_new_tokens is None
            or (type(self.max_new_tokens) is int and 0 < self.max_new_tokens <= self.max_seq_len),
            f"max_new_tokens must be 1..{self.max_seq_len}, the model's context",
        )
        _require(self.family in (None, *FAMILIES), f"family must be null or one of {', '.join(FAMILIES)}")
        _require(
            self.sliding_layers is None or _is_window(self.sliding_window, self.sliding_layers, self.n_layers),
            "sliding_layers must list layers of the model, and needs a sliding_window of 1 or more",
        )
        for name in ("model_code", "transformers"):
            _require(isinstance(getattr(self, name), str | None), f"{name} must be a string")
        _require(isinstance(self.multipliers, dict | None), "multipliers must be an object")
        for name, value in {"sliding_theta": self.sliding_theta or 1, **(self.multipliers or {})}.items():
            _require(_is_positive(value), f"{name:.40} must be a positive number, {SMALLEST}..{LARGEST}")

    @classmethod
    def from_dict(cls, values: dict[str, Any], origin: object) -> "ModelConfig":
        """Build a config, filling in the keys that follow from others. Errors name `origin`."""
        values = {key: value for key, value in values.items() if value is not None}
        check_format_version(values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, origin)
        try:
            unknown = sorted(values.keys() - {field.name for field in fields(cls)})
            _require(not unknown, f"unknown key {', '.join(map(repr, unknown)):.200}")
            width, heads = values.get("d_model"), values.get("n_heads")
            values.setdefault("n_kv_heads", heads)
            if "head_dim" not in values and type(width) is int and type(heads) is int and heads > 0:
                _require(width % heads == 0, f"d_model ({width}) must be a multiple of n_heads ({heads})")
                values["head_dim"] = width // heads
            missing = [field.name for field in fields(cls) if field.default is MISSING and field.name not in values]
            _require(not missing, f"missing or invalid: {', '.join(missing)}")
            return cls(**values)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        values = {key: value for key, value in asdict(self).items() if value or key not in IMPORTED_KEYS}
        return {"format_version": FORMAT_VERSION, **values}

    @property
    def qkv_sizes(self) -> list[int]:
        """The widths of Q, K and V in the fused projection's output."""
        return [heads * self.head_dim for heads in (self.n_heads, self.n_kv_heads, self.n_kv_heads)]


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise UserError(complaint)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and SMALLEST <= value <= LARGEST


def _is_window(size: Any, layers: Any, n_layers: int) -> bool:
    fits = type(size) is int and 1 <= size < 2**63
    return fits and isinstance(layers, list) and all(layer in range(n_layers) for layer in layers)


def _is_llama3_scaling(scaling: Any) -> bool:
    return (
        isinstance(scaling, dict)
        and scaling.keys() == {"rope_type", *LLAMA3_ROPE_KEYS}
        and scaling["rope_type"] == "llama3"
        and all(_is_positive(scaling[key]) for key in LLAMA3_ROPE_KEYS)
        and scaling["low_freq_factor"] < scaling["high_freq_factor"]
    )
