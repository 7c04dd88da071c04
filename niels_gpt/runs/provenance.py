"""Where a model's weights come from. It travels in checkpoints and bundles, for the model card."""

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired

from pydantic import Field, FiniteFloat, JsonValue, StringConstraints, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic refuses the standard one before Python 3.12

from niels_gpt.config.stages import STAGES
from niels_gpt.data.records import Credit, TableColumns
from niels_gpt.runtime.errors import UserError

if TYPE_CHECKING:  # a report reads these records without torch
    from torch import Tensor

    from niels_gpt.runtime.model import GPT

PRIVATE_TAG = "trained-on-private-notes"  # in the front matter of a Transformers export, which records no stages
TASK_FILE = "niels_gpt_task.json"  # holds its `ChatTask`. In config.json, that would outlive further training elsewhere


class Base(TypedDict):
    """The open model that training began from."""

    name: str  # never a local path
    licence: str | None
    custom_licence: NotRequired[bool]  # it is none of those that the hub has an id for
    private: NotRequired[bool]  # it was exported from a model that had read private files
    pad_token: NotRequired[str]  # niels-gpt needs none, but hands it on to Transformers
    lr_factor: NotRequired[Annotated[float, Field(gt=0, le=1)]]  # scales the default lr, if its weights are small


class Metrics(TypedDict):
    steps: int
    tokens: int
    val_loss: NotRequired[float]  # these are absent at a step that was not evaluated
    val_perplexity: NotRequired[float]
    val_bits_per_byte: NotRequired[float]


Caveat = Literal["clock", "extended", "unfinished", "early", "inferred"]
DottedKey = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class Reproduction(TypedDict):
    """How to train a stage again. See `formats/model_card.py`."""

    settings: dict[DottedKey, JsonValue]  # without local paths
    checkpoint: Literal["best", "last"]
    caveats: list[Caveat]  # why the weights may come out otherwise


class Stage(TypedDict):
    stage: Annotated[str, StringConstraints(pattern=f"^({'|'.join(STAGES)})$")]
    seq_len: NotRequired[int]  # the sequence length at which the metrics were measured
    figures: Metrics
    held_out: bool  # false if there was too little data, and validation used the training data
    sources: list[Credit]
    own_code: NotRequired[bool]  # a Trainer or callbacks of the user's took part, so `fit` cannot repeat it
    reproduction: NotRequired[Reproduction]


class NoveltyModel(TypedDict):
    """What a classifier needs to tell that a prompt is unlike its training rows. See `runtime/confidence.py`."""

    components: str  # principal components of hidden states, as little-endian FP16 in Base64
    median: FiniteFloat
    spread: Annotated[FiniteFloat, Field(gt=0)]


class ChatTask(TypedDict, total=False):
    """What a model remembers of the chats that it trained on last. A classifier's labels are in its chat format.

    Earlier releases stored answers here, under `labels`. Validation drops that key, so no new export copies it.
    """

    columns: TableColumns
    extra_columns: list[str]  # which of "system", "context" and "history" its tables had; absent if unknown
    schema: dict[str, JsonValue]  # of its answers, if they had fields. Only an enum holds any of their values
    calibration: tuple[FiniteFloat, FiniteFloat]  # the slope and the offset for the log-odds of its confidence
    novelty: NoveltyModel


class Provenance(TypedDict):
    base: Base | None  # for weights that niels-gpt did not start
    stages: list[Stage]  # the training since, oldest first
    untrained_ids: list[int]  # control ids that got their role on import; their rows have yet to learn it
    task: NotRequired[ChatTask]


def checked_provenance(values: Any, origin: object) -> Provenance:
    try:
        return TypeAdapter(Provenance).validate_python(values)
    except ValidationError:
        raise UserError(f"{origin} holds a damaged record of its training. Export the model again.") from None


def is_private(source: Credit) -> bool:
    """Tell whether a source is the user's own. The first release did not mark those, but gave them no credit."""
    return source["private"] or source["credit"] is None


def holds_private_data(provenance: Provenance) -> bool:
    sources = [source for stage in provenance["stages"] for source in stage["sources"]]
    return bool(provenance["base"] and provenance["base"].get("private")) or any(map(is_private, sources))


def weights_sha256(model: "GPT | Mapping[str, Tensor]") -> str:
    """Hash a model's weights. A checkpoint, its bundle and its Transformers folder all give the same hash."""
    digest = hashlib.sha256()
    for name, weight in sorted((model if isinstance(model, Mapping) else model.state_dict()).items()):
        digest.update(name.encode())
        digest.update(weight.cpu().float().contiguous().numpy().data)
    return digest.hexdigest()
