"""Checking values against the settings, with messages for people."""

import re
import reprlib
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from niels_gpt.config.files import MAX_CONFIG_DEPTH, Values
from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.config.stages import StageName
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, is_nested_too_deeply


def validated(values: Values, origin: object = None) -> Settings:
    if is_nested_too_deeply(values, MAX_CONFIG_DEPTH):  # by a dotted key, or in a stored file
        raise UserError(f"{origin or '--set'}: the settings are nested too deeply")
    try:
        return Settings.model_validate(values)
    except ValidationError as invalid:
        complaints = "\n".join(map(_complaint, invalid.errors()[:10]))
        raise UserError(f"{origin}: {complaints}" if origin else complaints) from None


def _complaint(error: Any) -> str:
    place = [str(part) for part in error["loc"]]
    key = ".".join(place)
    if error["type"] == "extra_forbidden":
        given = error["input"]
        while isinstance(given, dict) and len(given) == 1:  # `--set modle.d_ff=8` is nearest to `model.d_ff`
            ((name, given),) = given.items()
            key += f".{name}"
        return f"Unknown setting {key:.200}. Did you mean {_nearest_key(key[:200])}?"
    if error["type"] == "string_pattern_mismatch":
        return f"{'.'.join(place[:2])}: a source's name takes up to 64 letters, digits, - and _, not {error['input']!r}"
    problem = error["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    return f"{key}: {problem} (got {reprlib.repr(error['input'])})" if key else problem


def _nearest_key(key: str) -> str:
    keys = []
    for name, value in Settings().model_dump().items():
        keys += [name, *(f"{name}.{inner}" for inner in value)] if isinstance(value, dict) else [name]
    if in_source := re.match(r"\w+\.(?:val_)?sources\.[^.]+\.", key):
        keys = [in_source[0] + name for name in SourceSettings.model_fields]
    same_ending = [valid for valid in keys if valid.rpartition(".")[2] == key.rpartition(".")[2]]
    return get_close_matches(key, same_ending or keys, n=1, cutoff=0)[0]


def model_config(settings: Settings) -> ModelConfig:
    """The shape of a model that starts from nothing."""
    return ModelConfig.from_dict(settings.model.model_dump() | {"vocab_size": settings.tokenizer.vocab_size}, "model")


def check_together(settings: Settings, stages: list[StageName]) -> None:
    """Refuse values that are each possible but do not go together."""
    if not settings.init:
        model_config(settings)
        if settings.model.vocab_size not in (None, settings.tokenizer.vocab_size):
            raise UserError("model.vocab_size follows the tokenizer. Set tokenizer.vocab_size instead.")
        if settings.pretrain.start_from_counts and settings.model.tie_embeddings:
            raise UserError("pretrain.start_from_counts needs model.tie_embeddings=false. Switch one of them off.")
        if settings.pretrain.lora_rank:
            raise UserError("pretrain.lora_rank needs trained weights to adapt. Give --init, or leave it out.")
    if settings.sft.label_layers and settings.sft.lora_rank:
        raise UserError("A specialist for labels (sft.label_layers) trains whole layers. Leave out sft.lora_rank.")
    if settings.sft.label_layers and "dpo" in stages:
        raise UserError("A specialist for labels (sft.label_layers) cannot learn preferences. Leave out --preferences.")
    for name in stages:
        stage = settings.stage(name)
        if not settings.init:
            sequence_length(settings, name)
        if twice := stage.sources.keys() & stage.val_sources.keys():
            raise UserError(f"{min(twice)} names a source in both {name}.sources and {name}.val_sources. Rename one.")


def sequence_length(settings: Settings, stage: StageName, context: int | None = None) -> int:
    """The length of the stage's sequences. `context` is that of a starting model, which replaces the settings'."""
    context, wanted = context or settings.model.max_seq_len, settings.stage(stage).seq_len
    if wanted and wanted > context:
        raise UserError(f"{stage}.seq_len ({wanted}) exceeds the model's context, model.max_seq_len ({context})")
    length, piece = wanted or min(context, 2048), getattr(settings.stage(stage), "short_context", None)
    if length < 2:
        raise UserError("model.max_seq_len must be 2 or more")
    if piece and length % piece:
        raise UserError(f"{stage}.short_context ({piece}) must divide the length of a window ({length}), or be null")
    return length
