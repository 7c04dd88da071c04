"""Every setting, typed and strict, and the checks that explain a wrong one.

The docstring under a field is its entry in docs/settings.md, which `make docs` writes.
"""

import re
import reprlib
from dataclasses import MISSING, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, create_model

from niels_gpt.config.rewards import Rewards
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.runtime.config import IMPORTED_KEYS, ModelConfig
from niels_gpt.runtime.errors import UserError, is_nested_too_deeply
from niels_gpt.runtime.model_code import ModelCode

BUDGETS = ("steps", "time", "epochs")
SOURCE_LISTS = ("sources", "val_sources")
MAX_CONFIG_DEPTH = 16

Values = dict[str, Any]  # settings as plain values

TextKind = Literal["files", "hub", "stdlib", "fineweb_edu", "wikitext", "tinystories", "gutenberg", "notes"]
ChatKind = Literal["files", "hub", "primer", "dolly", "oasst1", "smoltalk"]


def parse_duration(value: Any) -> Any:
    """Turn `90s`, `30m`, `8h` or `1h30m` into seconds. A number stays as it is."""
    if not isinstance(value, str):
        return value
    part = r"(\d+(?:\.\d+)?) ?([smhd])"
    if not re.fullmatch(f"(?:{part} ?)+", value.lower()):
        raise ValueError("write a time with its unit, such as 90s, 30m or 8h")
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    return sum(float(number) * units[unit] for number, unit in re.findall(part, value.lower()))


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _lone_item(value: Any) -> Any:
    """A list of one name is stored as that name, so that both spellings compare equal when a run resumes."""
    return value if not isinstance(value, list) or len(value) > 1 else value[0] if value else None


Count = Annotated[int, Field(ge=1, le=2**48)]
Size = Annotated[int, Field(ge=1, le=2**20)]
Positive = Annotated[float, Field(gt=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Text = Annotated[str, StringConstraints(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]
SourceName = Annotated[str, StringConstraints(pattern=r"^[\w-]{1,64}$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


class SourceSettings(Section):
    path: Texts = []
    """Files or folders. For a hub data set, a local copy to read instead."""
    weight: Annotated[float, Field(ge=0)] | None = None
    """The source's share of the mix. Sources without a weight split a weight of 1 by their size."""
    kind: Literal[TextKind, ChatKind] | None = None
    """How the source is read. Default: its name if that is a kind, else `hub` if it has an `id`, else `files`."""
    id: Text | None = None
    """A data set on the Hugging Face hub."""
    config: Text | None = None
    """That data set's config."""
    split: Text | None = None
    """Its split. Default: `train`."""
    revision: Text | None = None
    """Its branch or commit."""
    column: Text | None = None
    """The column that holds the text or the messages."""
    prompt_columns: Texts = []
    """Set by `--prompt-column`."""
    answer_column: Annotated[Text | list[Text] | None, BeforeValidator(_lone_item)] = None
    """Set by `--answer-column`."""
    system: Text | None = None
    """Set by `--system`."""
    encoding: Text | None = None
    """Set by `--encoding`."""
    languages: Texts = ["en"]
    """The languages to keep from OASST1. `[]` keeps all."""
    max_tokens: Count | None = None
    """Stop reading after about this many tokens. Default for hub text: what the budget needs."""
    credit: Text | None = None
    """The source's line in the model card. Your own files count as private unless they have one."""


class TokenizerSettings(Section):
    vocab_size: Annotated[int, Field(ge=265, le=2**20)] = 16_000
    """The size of the vocabulary."""
    type: Literal["unigram", "bpe"] = "unigram"
    """The SentencePiece algorithm."""
    sample_bytes: Annotated[int, Field(ge=1000, le=32_000_000)] = 16_000_000
    """How much text the tokenizer is trained on."""


# A small model, where `ModelConfig` has no default. None follows from the tokenizer or from the other keys.
_MODEL_DEFAULTS = {
    "n_layers": 2,
    "d_model": 192,
    "n_heads": 3,
    "d_ff": 512,
    "max_seq_len": 512,
    "tie_embeddings": False,
}


def _model_field(field: Any) -> Any:
    default = _MODEL_DEFAULTS.get(field.name, None if field.default is MISSING else field.default)
    kind: Any = Count if field.type is int else field.type
    return kind if default is not None else kind | None, default


ModelSettings: Any = create_model(
    "ModelSettings",
    __base__=Section,
    **{field.name: _model_field(field) for field in fields(ModelConfig) if field.name not in IMPORTED_KEYS},
)


class DataSettings(Section):
    shard_tokens: Count = 2**24
    """The approximate size of a cache shard."""
    on_sentinel: Literal["error", "skip"] = "error"
    """What to do with text that holds the UUID spelling of a control token."""


def _without_removed(sources: Any) -> Any:
    """`name: null` takes a source out of the list that a preset gave."""
    return (
        {name: source for name, source in sources.items() if source is not None}
        if isinstance(sources, dict)
        else sources
    )


Sources = Annotated[dict[SourceName, SourceSettings], BeforeValidator(_without_removed)]


class StageSettings(Section):
    sources: Sources = {}
    """The training data, by name."""
    val_sources: Sources = {}
    """The validation data, by name. If given, nothing is held out of `sources`."""
    val_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.02
    """The share of each source that is held out. Small data sets give up more."""
    max_repeats: Positive = 4.0
    """The most epochs over one source while other sources still have data."""

    # The stage ends with the first of its budgets.
    steps: Count | None = None
    """The budget in optimizer steps. With no budget, pretraining takes 1,000 steps, SFT 3 epochs and DPO one."""
    time: Seconds | None = None
    """The budget in time, such as `90s` or `8h`."""
    epochs: Positive | None = None
    """The budget in epochs."""
    max_epochs: Positive | None = None
    """A limit on epochs that stays in force when the budget changes."""

    seq_len: Annotated[int, Field(ge=2)] | None = None
    """The sequence length. Default: the model's context, up to 2,048."""
    batch_size: Size = 16
    """Sequences, chats or pairs per optimizer step."""
    micro_batch_size: Size | None = None
    """Sequences per forward pass. Default: chosen to fit the device."""
    activation_checkpointing: bool = False
    """Recompute activations to save memory."""

    # What is None here follows from where the weights come from: see `default_recipe` in `training/optim.py`.
    optimizer: Literal["muon", "adamw"] | None = None
    """The optimizer of the blocks' matrices. Default: AdamW for open models and LoRA, else Muon."""
    lr: Positive | None = None
    """The blocks' peak learning rate. Set alone, it scales the next two as well."""
    embedding_lr: Positive | None = None
    """The embedding's learning rate."""
    head_lr: Positive | None = None
    """The learning rate of the output head and the norms."""
    momentum: Beta | None = None
    """Muon's momentum, or AdamW's first beta, in the blocks."""
    table_betas: Annotated[list[Beta], Field(min_length=2, max_length=2)] = [0.9, 0.95]
    """AdamW's betas for the embedding, the head and the norms."""
    warmup_steps: Annotated[int, Field(ge=0)] | None = None
    """Steps of learning-rate warm-up. Default: 10, or 0 for Muon from random weights."""
    decay_fraction: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The final fraction of the budget, over which the learning rate falls linearly to zero."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """The weight decay of the blocks' matrices."""
    table_decay_steps: Annotated[float, Field(ge=1)] | None = None
    """Gives the embedding and the head a weight decay of 1 / (learning rate × this)."""
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    lora_rank: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Train LoRA adapters of this rank, and freeze the weights."""
    lora_lr_ratio: Positive = 1.0
    """LoRA+: the B matrices learn at `lr`, and the A matrices at `lr` divided by this."""

    eval_every: Count | None = None
    """Steps between validations. Default: a tenth of the budget."""
    eval_tokens: Count | None = 65_536
    """Tokens scored per validation. `null` scores all."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. Each validation also writes one."""
    checkpoint_time: Seconds = 600.0
    """The longest time between checkpoints, in seconds."""
    log_every: Count = 10
    """Steps between logged metrics."""
    sample_prompts: Texts = []
    """Prompts that are sampled at each validation. On your own chats, the default is two held-out prompts."""
    sample_tokens: Size = 48
    """The length of each sample."""

    @property
    def sequences_per_step(self) -> int:
        return self.batch_size

    @property
    def generated_tokens(self) -> int:
        """The most tokens that the model itself adds to each item of a batch."""
        return 0


class PretrainSettings(StageSettings):
    sources: Sources = {"stdlib": SourceSettings()}
    sample_prompts: Texts = ["It was late in the evening, and", "The first thing to know is that"]

    # These are speed-ups. None of them leaves a trace in the exported model.
    start_from_counts: bool = False
    """Initialise the embedding and the head from bigram and co-occurrence counts, and build in an induction head."""
    counted_tokens: Annotated[int, Field(ge=1000, le=2**30)] = 2**25
    """The most tokens that `start_from_counts` counts. Each takes about 30 bytes of memory meanwhile."""
    shared_updates: Annotated[int, Field(ge=2, le=1024)] | None = None
    """Let tokens that occur in similar contexts share their updates of the head, by an SVD of this rank."""
    sampled_softmax: Size | None = None
    """Use a sampled softmax with this many negatives. On CUDA use 2048, since fewer launch many small kernels."""
    short_context: Size | None = None
    """Split sequences to this length in three steps out of four."""


class ChatSettings(StageSettings):
    sample_prompts: Texts = ["Who are you?", "What is the capital of France?"]
    freeze_embeddings: bool | None = None
    """Freeze the embedding and the head. Default: only if a huge vocabulary holds most of the weights."""


class SFTSettings(ChatSettings):
    sources: Sources = {"primer": SourceSettings()}
    last_turn_only: bool = False
    """Train only on the last answer of each chat."""
    sampled_softmax: Size | None = None
    """Use a sampled softmax with this many negatives for each step."""
    lora_int8: bool = False
    """Multiply by LoRA's frozen matrices in int8, which takes 50% more memory for them. Only in FP32 on x86 CPUs."""
    replay: Annotated[float, Field(ge=0, le=1)] = 0.25
    """General examples mixed in per chat, against forgetting."""
    task: bool = False
    """Make `auto` plan for accuracy on this one task, as the `task` preset does."""
    label_layers: Size | None = None
    """Train a specialist (a classifier) from this many of the starting model's layers."""
    label_word_tokens: bool = False
    """Give a new specialist's tokenizer further BPE merges, which are learned from the prompts."""
    best_by: Literal["loss", "exact_match"] = "loss"
    """The validation metric that chooses `best.ckpt`."""
    added: list[SourceName] = []
    """Set by `fit`: the sources that were added to a finished stage, oldest first."""
    continues: Annotated[str, StringConstraints(pattern=r"^sft\.old-\d+$")] | None = None
    """Set by `fit`: the folder of the earlier stage that this one continues."""


class DPOSettings(ChatSettings):
    batch_size: Size = 8
    eval_tokens: Count | None = 16_384
    beta: Positive = 0.1
    """A larger value keeps the model closer to where it started."""
    sft_weight: Annotated[float, Field(ge=0)] = 1.0
    """The weight of the SFT loss on the chosen answer. 0 gives plain DPO."""


class GRPOSettings(ChatSettings):
    batch_size: Size = 4
    """Prompts in an optimizer step. Each gets `num_generations` answers."""
    eval_tokens: Count | None = 8192
    """Tokens of the held-out prompts that each validation answers."""
    log_every: Count = 1
    num_generations: Annotated[int, Field(ge=2, le=1024)] = 8
    """Answers that are sampled for each prompt, and compared with each other."""
    max_new_tokens: Size = 128
    """The longest answer. It is cut off there, or where it fills `seq_len` with its prompt."""
    temperature: Positive = 1.0
    """The temperature of sampling. Validation decodes greedily."""
    beta: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the KL divergence from the starting model. Above 0, that model is held in memory too."""
    rewards: Texts = []
    """Set by `--reward`: the names of the reward functions."""

    @property
    def sequences_per_step(self) -> int:
        return self.batch_size * self.num_generations

    @property
    def generated_tokens(self) -> int:
        return self.num_generations * self.max_new_tokens


class ExportSettings(Section):
    checkpoint: Literal["best", "last"] = "best"
    """Which checkpoint of a fine-tuning stage is the run's model."""


class Settings(Section):
    auto: bool = False
    """Choose the settings that you leave open from the machine, the data and the budget."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the weights, the splits and the order of the data."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where to train."""
    devices: Annotated[int, Field(ge=1, le=256)] = 1
    """How many of this machine's GPUs to use, or how many CPU processes."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of training."""
    self_check: Literal["auto", "always", "never"] = "auto"
    """Test the device's kernels before training. `auto` does so on CUDA and MPS."""
    compile: Literal["auto", True, False] = "auto"
    """Use `torch.compile`. `auto` does so for long pretraining runs on CUDA."""
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_as_list)] = []
    """A logger, or a list of them."""
    init: Text | None = None
    """Set by `--init`."""
    enable_thinking: bool | None = None
    """Passed to the chat template of `init`. Use `false` to teach a Qwen3 plain answers."""
    data_dir: Text | None = None
    """Set by `--data-dir`."""
    tokenizer: TokenizerSettings = TokenizerSettings()
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    pretrain: PretrainSettings = PretrainSettings()
    sft: SFTSettings = SFTSettings()
    dpo: DPOSettings = DPOSettings()
    grpo: GRPOSettings = GRPOSettings()
    export: ExportSettings = ExportSettings()
    _run_dir: Path = Path("runs/quickstart")  # never stored, since a run may be moved
    _code: ModelCode | None = None  # never stored either, since code runs only if the command itself names it
    _rewards: Rewards = {}  # likewise

    def stage(self, name: str) -> StageSettings:
        return getattr(self, name)

    def with_stage(self, name: str, **changes: Any) -> Self:
        return self.model_copy(update={name: self.stage(name).model_copy(update=changes)})

    def in_run(self, run_dir: Path, code: ModelCode | None = None) -> Self:
        settings = self.model_copy()
        settings._run_dir, settings._code = run_dir, code
        return settings

    def with_rewards(self, rewards: Rewards) -> Self:
        settings = self.with_stage("grpo", rewards=list(rewards) or self.grpo.rewards)
        settings._rewards = rewards
        return settings

    def with_values(self, values: Values, origin: object = None) -> "Settings":
        """Return other settings for the same command."""
        return validated(values, origin).in_run(self.run_dir, self.code).with_rewards(self.rewards)

    @property
    def code(self) -> ModelCode | None:
        """The file that `--model-code` names."""
        return self._code

    @property
    def rewards(self) -> Rewards:
        """The functions that `--reward` names."""
        return self._rewards

    @property
    def run_dir(self) -> Path:
        return self._run_dir

    @property
    def data_folder(self) -> Path:
        return Path(self.data_dir) if self.data_dir else self.run_dir / "data"


def validated(values: Values, origin: object = None) -> Settings:
    """Return `values` as settings, or raise an error that names each wrong key and the `origin` of the values."""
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


def trains_on_primer_alone(values: Values) -> bool:
    """Tell whether SFT reads nothing but the demo's own dialogues."""
    sources = values["sft"]["sources"].items()
    return all((source["kind"] or name) == "primer" for name, source in sources if source["weight"] != 0)


def model_config(settings: Settings) -> ModelConfig:
    """Return the shape of a model that starts from random weights."""
    return ModelConfig.from_dict(settings.model.model_dump() | {"vocab_size": settings.tokenizer.vocab_size}, "model")


def check_together(settings: Settings, stages: list[StageName]) -> None:
    """Refuse values that are each possible but do not go together."""
    if not settings.init:
        model_config(settings)
        if settings.model.vocab_size not in (None, settings.tokenizer.vocab_size):
            raise UserError("model.vocab_size follows the tokenizer. Set tokenizer.vocab_size instead.")
        if settings.pretrain.start_from_counts and settings.model.tie_embeddings:
            raise UserError("pretrain.start_from_counts needs model.tie_embeddings=false. Switch one of them off.")
        if settings.pretrain.shared_updates and not settings.pretrain.start_from_counts:
            raise UserError("pretrain.shared_updates needs pretrain.start_from_counts=true. Set that, or leave it out.")
        if settings.pretrain.lora_rank:
            raise UserError("pretrain.lora_rank needs trained weights to adapt. Give --init, or leave it out.")
    if settings.sft.label_layers and settings.sft.lora_rank:
        raise UserError("A specialist for labels (sft.label_layers) trains whole layers. Leave out sft.lora_rank.")
    if settings.sft.label_layers and (others := [STAGES[name].content for name in stages if STAGES[name].optional]):
        raise UserError(
            f"A specialist for labels (sft.label_layers) cannot learn {others[0]}. Leave out --{others[0]}."
        )
    for name in stages:
        stage = settings.stage(name)
        if not settings.init:
            sequence_length(settings, name)
        if twice := stage.sources.keys() & stage.val_sources.keys():
            raise UserError(f"{min(twice)} names a source in both {name}.sources and {name}.val_sources. Rename one.")


def sequence_length(settings: Settings, stage: StageName, context: int | None = None) -> int:
    """Return the length of the stage's sequences. A starting model's `context` replaces `model.max_seq_len`."""
    context, wanted = context or settings.model.max_seq_len, settings.stage(stage).seq_len
    if wanted and wanted > context:
        raise UserError(f"{stage}.seq_len ({wanted}) exceeds the model's context, model.max_seq_len ({context})")
    length, short = wanted or min(context, 2048), getattr(settings.stage(stage), "short_context", None)
    if length < 2:
        raise UserError("model.max_seq_len must be 2 or more")
    if short and length % short:
        raise UserError(f"{stage}.short_context ({short}) must divide the sequence length ({length}), or be null")
    return length
