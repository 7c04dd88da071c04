"""The LightningDataModule that all stages share. A batch is a pure function of the seed, the step and its place."""

import math
from collections import UserList
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import count, zip_longest
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import LightningDataModule

from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import BUDGETS, Settings, StageSettings, model_config, sequence_length
from niels_gpt.data.examples import Example
from niels_gpt.data.preparation import Preparation
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.streams import read_for_step, reading_ahead
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runs.resume import changes_since_start, refuse_changes
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.batch import MicroBatch, StepTotals, collate_padded, with_negatives
from niels_gpt.training.measure import usual_micro_batch_size
from niels_gpt.training.model_setup import starting_model
from niels_gpt.training.speed import expected_tokens
from niels_gpt.training.speedups.sampled_softmax import COUNTED_TOKENS, NegativeSampler
from niels_gpt.training.trainer_options import budget_of, check_trainer, validate_each_epoch

VALIDATION_GROUP = 64  # sequences that are collated together
# With a budget in time, one validation scores at most this share of the tokens that training will see.
VALIDATION_SHARE, MIN_VALIDATION_TOKENS = 0.03, 4096
NO_IDLE_CORE = {"cpu"}  # training on these devices leaves no core for a thread that collates


class StageDataModule(LightningDataModule):
    """Builds a stage's tokenizer and caches, and collates their sequences into micro-batches."""

    stage: ClassVar[str]
    batch_class: ClassVar[type[MicroBatch]] = MicroBatch
    data: StageData
    tokenizer: TextTokenizer
    pads = False  # the module sets this where its device needs padded rows
    takes_trainers_budget = True  # under `fit`, a user's Timer only stops the stage early

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self._own_budget = self.options.model_dump(include={*BUDGETS, "max_epochs"})
        self.record: dict[str, Any] | None = None  # which caches it reads, once they are ready
        self._given_tokenizer: TextTokenizer | None = None
        self._resumed_at: int | None = None
        self._sampler: NegativeSampler | None = None

    @property
    def options(self) -> StageSettings:
        """This stage's section of the settings."""
        return self.settings.stage(self.stage)

    def prepare_data(self) -> None:
        """Build a missing tokenizer and caches, for the Trainer's model and budget."""
        if self.trainer is None:
            start = starting_model(self.settings, self.stage, accept_labels=True)
            config = start.model.config if start else model_config(self.settings)
            return self.prepare(start.tokenizer if start else None, config)
        module: Any = self.trainer.lightning_module
        if self.trainer.state.fn == "fit":
            check_trainer(self.trainer)
            if self.takes_trainers_budget:
                self.settings = self.settings.with_stage(self.stage, **budget_of(self.trainer) or self._own_budget)
        if module.loaded_from and not changes_since_start(module.loaded_from, self.settings, self.stage):
            with suppress(UserError):  # as long as its data is there, what that checkpoint held out stays held out
                return self.resume(module.loaded_from, module.tokenizer, module.model.config)
        self.prepare(module.tokenizer, module.model.config)

    def prepare(self, tokenizer: TextTokenizer | None, config: ModelConfig, speed: float | None = None) -> None:
        """Read the sources into caches, unless that is done. Without a `tokenizer`, one is trained.

        The model's `config` gives the sequence length and, with a budget in time, how much to read. `speed` is in
        tokens a second; by default it is measured.
        """
        if self._is_ready_for(tokenizer, config):
            return
        self._plan_reading(config, expected_tokens(self.settings, self.stage, config, speed))
        self._given_tokenizer, self._resumed_at = tokenizer, None
        data, self.tokenizer = self._preparation.fresh(tokenizer)  # the chats may add to its chat format
        self._use(data)

    def check(self) -> None:
        """Refuse, before any stage trains, whatever else than its data would make this one fail."""

    def resize(self, settings: Settings, tokens: float) -> None:
        """Keep the caches of text, for a new model of another size that will train on about so many tokens."""
        self.settings, record = settings, self.data.record()
        self._plan_reading(model_config(settings), tokens)
        self._use(self._preparation.opened(self.tokenizer, record))

    def resume(self, checkpoint: dict[str, Any], tokenizer: TextTokenizer, config: ModelConfig) -> None:
        """Open the data that the checkpoint's stage began with, unless that is done."""
        record, step = checkpoint["settings"][RECORD_KEY], checkpoint["global_step"]
        if self._resumed_at == step and self._is_ready_for(tokenizer, config):
            return
        self._plan_reading(config, expected_tokens(self.settings, self.stage, config))
        self._use(self._preparation.resumed(tokenizer, record["caches"], step))
        self._given_tokenizer = self.tokenizer = tokenizer
        self._resumed_at, self.eval_tokens = step, record["eval_tokens"]

    def restore(
        self, checkpoint: dict[str, Any], settings: Settings, tokenizer: TextTokenizer, config: ModelConfig
    ) -> None:
        """Follow a checkpoint that the Trainer loads. Only validating may use other data than it began with."""
        if self.trainer and self.trainer.state.fn == "fit":
            refuse_changes(checkpoint, settings, self.stage)
        if changes_since_start(checkpoint, settings, self.stage):
            self.prepare(tokenizer, config)
        else:
            self.resume(checkpoint, tokenizer, config)

    def _is_ready_for(self, tokenizer: TextTokenizer | None, config: ModelConfig) -> bool:
        same_tokenizer = bool(self.record) and tokenizer in (self._given_tokenizer, self.tokenizer)
        return same_tokenizer and self._scope == self._scope_of(config)

    def _scope_of(self, config: ModelConfig) -> tuple[Any, ...]:
        """The sequence length and the budget, which decide how the sources are cut and how far they are read."""
        budget = [getattr(self.options, key) for key in (*BUDGETS, "max_epochs")]
        return sequence_length(self.settings, self.stage, config.max_seq_len), *budget

    def _plan_reading(self, config: ModelConfig, tokens: float | None) -> None:
        self.record, self._scope, self._config = None, self._scope_of(config), config
        self._preparation = Preparation(self.stage, self.settings, self.settings.data_folder, self._scope[0], tokens)
        self.eval_tokens = self.options.eval_tokens
        if self.eval_tokens and tokens:
            self.eval_tokens = min(self.eval_tokens, max(int(tokens * VALIDATION_SHARE), MIN_VALIDATION_TOKENS))

    def _use(self, data: StageData) -> None:
        self.data, self.record, self._sampler = data, data.record(), None

    def setup(self, stage: str) -> None:
        self.prepare_data()  # on the other ranks, it finds what rank 0 has built
        if not hasattr(self, "data"):
            self.data = self._preparation.opened(self.tokenizer, self.record or {})
        if stage == "fit":
            validate_each_epoch(self.trainer, math.ceil(sum(self.data.sizes.values()) / self.options.batch_size))

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the caches anew, in `setup`."""
        state = {key: value for key, value in vars(self).items() if key not in ("data", "replay")}
        return state | ({} if self.record is None else {"_preparation": replace(self._preparation)})

    def read_for(self, step: int | None) -> None:
        """Take in the further parts of a long stream that the step draws from or, without a step, all of them."""
        if self.data.unread:
            self.data = read_for_step(self._preparation, self.tokenizer, self.data, step)
            self.record = self.data.record()

    @property
    def _layout(self) -> tuple[int, int, int]:
        """The micro-batches of a step on one rank, this rank, and the number of ranks."""
        trainer = self.trainer
        return (trainer.accumulate_grad_batches, trainer.global_rank, trainer.world_size) if trainer else (1, 0, 1)

    @property
    def micro_batch_size(self) -> int:
        """A step's sequences, split over the Trainer's accumulation and ranks."""
        accumulation, _, world_size = self._layout
        return math.ceil(self.options.sequences_per_step / accumulation / world_size)

    @property
    def usual_rows(self) -> int:
        """The sequences to compute at once where the accumulation leaves a choice, as in validation."""
        return max(1, self.usual_tokens // self.data.seq_len)

    @property
    def usual_tokens(self) -> int:
        """The tokens to compute in one forward pass. For a large model on a CPU, they can be fewer than `seq_len`."""
        if self.options.micro_batch_size:
            tokens = self.options.micro_batch_size * self.data.seq_len
        else:
            device = self.trainer.strategy.root_device.type if self.trainer else "cpu"
            tokens = usual_micro_batch_size(device, seq_len=1, config=self._config)  # each sequence is one token
        return min(tokens, self.micro_batch_size * self.data.seq_len)

    def examples(self, step: int) -> list[Example]:
        """The sequences of an optimizer step, for all ranks."""
        return self.data.examples_of_step(step)

    def rank_share(self, count: int) -> slice:
        """Which of a step's sequences this rank gets. The ranks take turns, since sources differ in their lengths."""
        _, rank, world_size = self._layout
        return slice(rank, None, world_size)

    def loss_count(self, examples: list[Example]) -> int:
        """What the loss of a step with these examples is a mean over."""
        return _supervised_tokens(examples)

    def collate(self, examples: list[Example], max_batches: int) -> list[MicroBatch]:
        """Lay sequences into micro-batches of the usual size, or larger ones to keep within `max_batches`."""
        return collate_padded(examples, self.usual_rows * self.data.seq_len, max_batches, self.data.seq_len)

    def micro_batches(self, step: int) -> list[MicroBatch]:
        """This rank's micro-batches of an optimizer step. There are always as many as the Trainer accumulates."""
        self.read_for(step)
        accumulation, _, world_size = self._layout
        examples = self.examples(step)
        share = self.rank_share(len(examples))
        batches = self.collate(examples[share], accumulation)
        lengths = np.array([len(ids) - 1 for ids, _ in examples])
        surplus = (sum(batch.inputs.numel() for batch in batches) - int(lengths[share].sum())) * world_size
        totals = StepTotals(
            loss_count=self.loss_count(examples),
            supervised=_supervised_tokens(examples),
            tokens=int(lengths.sum()),
            padding=max(surplus, 0),
            shared=min(max(-surplus, 0), int(lengths.sum()) - 1),
            mean_length=float(np.average(lengths, weights=lengths)),
        )
        if size := getattr(self.options, "sampled_softmax", None):
            if not self._sampler:
                self._sampler = NegativeSampler(self.data.sample_ids(COUNTED_TOKENS), self._config.vocab_size, size)
            batches = with_negatives(batches, self._sampler, examples, (self.settings.seed, step), share.start)
        return self.as_step(batches, totals, step)

    def as_step(self, batches: list[Any], totals: StepTotals, step: int) -> list[Any]:
        """Fill micro-batches up to as many as the Trainer accumulates, and give each what it needs of its step."""
        accumulation, rank, world_size = self._layout
        totals = totals._replace(micro_batches=accumulation * world_size)
        # DDP averages during the last backward pass, so that one must reach every weight, even on a rank without data.
        batches = batches or [self.batch_class.unsupervised(1)]
        batches = [self.batch_class.unsupervised(0)] * (accumulation - len(batches)) + batches
        seeds = np.random.SeedSequence([self.settings.seed, step, rank]).generate_state(accumulation).tolist()
        return [replace(batch, step=totals, seed=seed) for batch, seed in zip(batches, seeds, strict=True)]

    def train_dataloader(self) -> "TrainLoader":
        return TrainLoader(self)

    def val_dataloader(self) -> UserList[MicroBatch]:
        """The sources take turns, so that `limit_val_batches` sees them all. Every rank gets as many batches."""
        turns = zip_longest(*map(self._validation_batches, self.data.val))
        batches = [batch for turn in turns for batch in turn if batch]
        _, rank, world_size = self._layout
        batches += [self.batch_class.unsupervised(0)] * (-len(batches) % world_size)
        return UserList(batches[rank::world_size])  # Lightning takes a plain list for a list of loaders

    def validation_groups(self, source: str) -> Iterator[list[Example]]:
        max_tokens = self.eval_tokens and math.ceil(self.eval_tokens / len(self.data.val))
        examples = self.data.val[source].for_scoring(max_tokens)
        for start in range(0, len(examples), VALIDATION_GROUP):
            yield examples[start : start + VALIDATION_GROUP]

    def _validation_batches(self, source: str) -> Iterator[MicroBatch]:
        for examples in self.validation_groups(source):
            for batch in self.collate(examples, len(examples)):
                yield replace(batch, source=source)


def _supervised_tokens(examples: list[Example]) -> int:
    return sum(len(ids) - 1 if mask is None else int(mask[1:].sum()) for ids, mask in examples)


class TrainLoader:
    """Yields micro-batches without end, from the Trainer's `global_step` on. So a resume needs no state of its own."""

    def __init__(self, datamodule: StageDataModule) -> None:
        self.datamodule = datamodule

    def __iter__(self) -> Iterator[MicroBatch]:
        module, trainer = self.datamodule, self.datamodule.trainer
        reads_ahead = module.data.unread and (trainer is None or trainer.is_global_zero)
        first = trainer.global_step if trainer else 0
        with reading_ahead(module._preparation, module.tokenizer, module.data) if reads_ahead else nullcontext():
            if trainer and trainer.strategy.root_device.type not in NO_IDLE_CORE:
                yield from self._prefetched(first)
            for step in count(first):
                yield from module.micro_batches(step)

    def _prefetched(self, first: int) -> Iterator[MicroBatch]:
        """A thread collates one step ahead of the device."""
        with ThreadPoolExecutor(1) as thread:
            ready = self.datamodule.micro_batches(first)
            for step in count(first + 1):
                self.datamodule.read_for(step)  # it can change the budget, so all ranks must do it at the same step
                coming = thread.submit(self.datamodule.micro_batches, step)
                yield from ready
                ready = coming.result()
