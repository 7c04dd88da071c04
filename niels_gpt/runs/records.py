"""The records that a run stores, each declared once for the code that writes, checks and reports it.

A field with a default may be absent from a file of an earlier release.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, field_serializer

from niels_gpt.config.files import Config
from niels_gpt.config.settings import Values
from niels_gpt.runs.provenance import NoveltyModel

Number = Annotated[float, Field(gt=-1e100, lt=1e100)]  # finite, and safe to add and to scale
Amount = Annotated[float, Field(ge=0, lt=1e100)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class AutoRecord(BaseModel, allow_inf_nan=False):
    """What `auto` measured and chose for a run."""

    flops: dict[str, Annotated[float, Field(gt=1e3, lt=1e20)]] = {}  # by device and precision
    given: list[str] = []  # the keys that the user has set
    chosen: Values = {}
    reasons: list[str] = []  # the first is the plan in one plain line


class RunFile(BaseModel):
    """The contents of `run.json`, from which the next command on the run starts."""

    settings: Values = {}
    config: Config = Config()  # as it was last given, to tell later what has been edited in it
    given: list[str] = []  # the keys that the user has named in any command on this run
    auto: AutoRecord = AutoRecord()


class SourceUse(BaseModel):
    """A source's share of the training sequences, and the number of epochs over it."""

    share: Number
    repeats: Number


class SourceStats(BaseModel, extra="allow"):
    documents: Count
    held_out: Count
    tokens: Count
    bytes_per_token: Number
    planned: SourceUse | None
    dropped: dict[str, Count]
    warning: str | None = None


class CacheIdentity(BaseModel, extra="allow"):
    """The part of a source's record that tells whether two runs read the same data. `data/` declares the rest."""

    fingerprint: str
    split_version: int = 1
    held_out: list[int] | None = None


class StageRecord(BaseModel):
    """What was found or chosen for a stage. `resolved_settings.json` and each checkpoint hold it under `record`."""

    stage: str
    versions: dict[str, str]
    device: str
    device_name: str
    ranks: int = 1
    threads: int
    precision: Literal["fp32", "bf16", "fp16"]
    precision_reason: str
    explicit_mask: bool
    compiled: bool = False
    model: dict[str, Any]
    model_code_sha256: str | None = None
    module: str | None = None  # the name of a user's subclass
    module_sha256: str | None = None
    parameters: str | None = None
    seq_len: int
    micro_batch_size: PositiveInt
    activation_checkpointing: bool = False
    recipe: dict[str, Any]
    eval_tokens: Count | None
    pretraining: str | None  # the hashes of the earlier stage's checkpoint that this one began from
    tokenizer_sha256: str
    caches: dict[str, CacheIdentity]
    data: dict[str, SourceStats] = {}


class Summary(BaseModel, extra="allow"):
    """The contents of a finished stage's `summary.json`. The stage's other validation metrics stand beside these."""

    stage: str
    steps: Count
    epochs: Amount
    tokens: Count
    train_seconds: Amount
    seconds: Amount
    tokens_per_second: Amount
    val_loss: float
    val_bits_per_byte: float
    val_held_out: bool
    initial_val_loss: float | None
    best: dict[str, Any]  # the step and the validation metrics of `best.ckpt`
    mix: dict[str, SourceUse]
    padding_fraction: Amount
    skipped_steps: Count
    finished_early: bool = False  # by `--finish`


def _checked_summary(values: dict[str, Any]) -> dict[str, Any]:
    return Summary.model_validate(values).model_dump()


class TrainState(BaseModel, allow_inf_nan=False):
    """How far a stage has come. A checkpoint stores it under `tally`."""

    tokens: Count = 0
    padding: Count = 0
    skipped_steps: Count = 0
    train_seconds: Amount = 0.0  # in steps alone
    progress: Amount = 0.0  # through the budget, from 0 to 1
    warmup_start: Count = 0  # the learning rate warms up again when the budget grows after it has fallen
    early_decay: tuple[Count, Count] | None = None  # the steps at which the decay of `--finish` begins and ends
    initial_val_loss: float | None = None
    calibration: tuple[float, float] | None = None  # of a classifier, at the last validation
    novelty: NoveltyModel | None = None  # likewise
    replayed: list[tuple[list[int], list[int]]] | None = None  # prompts and answers; empty if it replays text
    reference_sha256: str | None = None  # of the weights that GRPO's KL term measures from
    rewards_sha256: str | None = None  # of the code of GRPO's reward functions
    summary: Annotated[dict[str, Any], AfterValidator(_checked_summary)] | None = None  # once the stage has finished

    def count_step(self, tokens: int, padding: int, skipped: Any) -> None:
        """Count an optimizer step. `skipped` is a tensor on the device, which is read only when the state is saved."""
        self.tokens += tokens
        self.padding += padding
        self.skipped_steps = self.skipped_steps + skipped.int()

    @field_serializer("skipped_steps")
    def _as_number(self, count: Any) -> int:
        return int(count)
