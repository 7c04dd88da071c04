"""Where a model's weights come from. It travels in checkpoints and bundles, for the model card."""

from typing import Any, Literal, NotRequired

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic refuses the standard one before Python 3.12

from niels_gpt.runtime.errors import UserError


class Base(TypedDict):
    name: str  # never a local path
    licence: str | None


class Figures(TypedDict):
    steps: int
    tokens: int
    val_loss: NotRequired[float]  # these are absent at a step that was not evaluated
    val_perplexity: NotRequired[float]
    val_bits_per_byte: NotRequired[float]


class Credit(TypedDict):
    credit: str | None
    private: bool


class Stage(TypedDict):
    stage: Literal["pretrain", "sft"]
    seq_len: NotRequired[int]  # the window that the figures were measured in
    figures: Figures
    held_out: bool  # false if there was too little data, and validation used the training data
    sources: list[Credit]


class Provenance(TypedDict):
    base: Base | None  # for weights that niels-gpt did not start
    stages: list[Stage]  # the training since, oldest first
    untrained_ids: list[int]  # control ids that got their role on import; their rows have yet to learn it


def checked_provenance(values: Any, origin: object) -> Provenance:
    try:
        return TypeAdapter(Provenance).validate_python(values)
    except ValidationError:
        raise UserError(f"{origin} holds a damaged record of its training. Export the model again.") from None
