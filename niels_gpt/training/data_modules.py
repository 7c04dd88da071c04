"""The LightningDataModules. A batch is a pure function of the seed, the step and its place in the step."""

import math
from collections import UserList
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from itertools import count, zip_longest
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import Timer

from niels_gpt.common.memory import default_micro_batch_size
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import Settings, StageSettings
from niels_gpt.config.stages import STAGES
from niels_gpt.data.examples import Example
from niels_gpt.data.packing import pack
from niels_gpt.data.preparation import Preparation
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.streams import read_for_step, reading_ahead
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runs.resuming import changes_since_start
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.precision import find_device
from niels_gpt.training.batches import MicroBatch
from niels_gpt.training.losses import Negatives, NegativeSampler
from niels_gpt.training.speed import expected_tokens
from niels_gpt.training.unpadded import attends_unpadded, unpadded_rows

if TYPE_CHECKING:
    from niels_gpt.training.modules import StageModule
    from niels_gpt.training.replay import Replay

VALIDATION_SEQUENCES_PER_PACK = 64
# With a budget in time, one validation scores at most this share of the tokens that training will see.
VALIDATION_SHARE, MIN_VALIDATION_TOKENS = 0.03, 4096
COUNTED_FOR_NEGATIVES = 2**23  # tokens
WHOLE_WINDOWS_EVERY = 4  # steps. Without them a model cannot use its far positions, and validation misleads
NO_IDLE_CORE = {"cpu"}  # devices beside which no thread makes the next step's batches


class StageDataModule(LightningDataModule):
    stage: ClassVar[str]
    counts_examples = False  # rather than supervised tokens, for the mean of the loss
    data: StageData
    tokenizer: TextTokenizer
    replay: "Replay | None" = None  # the module's
    vocab_size: int  # the model's, which may have more rows than the tokenizer has pieces

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.record: dict[str, Any] | None = None  # of the caches, once they are ready
        self.eval_tokens = self.options.eval_tokens
        self.micro_batch_size = self.options.micro_batch_size or 0
        self.planned = False  # by `fit`, which has settled the budget, the data and the micro-batch size

    @property
    def options(self) -> StageSettings:
        return self.settings.stage(self.stage)

    def prepare_data(self) -> None:
        """Build a missing tokenizer and caches."""
        if self.planned:
            return
        earlier, self.settings = self.settings, self._with_trainers_budget()
        module: Any = self.trainer.lightning_module if self.trainer else None
        other_model = self.record and module and module.tokenizer and module.tokenizer.sha256 != self.tokenizer.sha256
        if self.record and self.settings == earlier and not other_model:
            return
        module = module or resolve_name(STAGES[self.stage].module)(self.settings)
        if module.loaded_from and not changes_since_start(module.loaded_from, self.settings, self.stage):
            with suppress(UserError):  # as long as its data is there, what that checkpoint held out stays held out
                return self.prepare_for(module, module.loaded_from)
        self.prepare_for(module)

    def _with_trainers_budget(self) -> Settings:
        """`max_steps` and `max_time` replace the budget of the settings."""
        trainer: Any = self.trainer
        steps, seconds = trainer.max_steps if trainer and trainer.max_steps > 0 else None, None
        for timer in trainer.callbacks if trainer else []:
            if isinstance(timer, Timer) and (remaining := timer.time_remaining()) is not None:
                seconds = round(remaining + timer.time_elapsed(), 2)
        if steps is None and seconds is None:
            return self.settings
        return self.settings.with_stage(self.stage, steps=steps, time=seconds, epochs=None, max_epochs=None)

    def setup(self, stage: str) -> None:
        self.prepare_data()  # on the other ranks, it finds what rank 0 has built
        if not hasattr(self, "data"):
            self.data = self._preparation.opened(self.tokenizer, self.record or {})

    def prepare_for(
        self, module: "StageModule", checkpoint: dict[str, Any] | None = None, tokens_per_second: float | None = None
    ) -> None:
        """The data for that module's tokenizer and context. With a checkpoint, the data that its stage began with."""
        self._fit_micro_batches_to(module)
        self.made_for = module.tokenizer  # the data may then add to its chat format
        tokens = self.options.time and expected_tokens(module, self.settings, self.micro_batch_size, tokens_per_second)
        self._preparation = Preparation(self.stage, self.settings, self.settings.data_folder, module.seq_len, tokens)
        if checkpoint:
            assert module.tokenizer
            record, self.tokenizer = checkpoint["settings"][RECORD_KEY], module.tokenizer
            self.data = self._preparation.resumed(self.tokenizer, record["caches"], checkpoint["global_step"])
            self.eval_tokens = record["eval_tokens"]
        else:
            self.data, self.tokenizer = self._preparation.fresh(module.tokenizer)
            if self.eval_tokens and tokens:
                self.eval_tokens = min(self.eval_tokens, max(int(tokens * VALIDATION_SHARE), MIN_VALIDATION_TOKENS))
        self.record, self.vocab_size = self.data.record(), module.model.config.vocab_size
        vars(self).pop("_sampler", None)

    def reopen_for(self, module: "StageModule", tokens: float) -> None:
        """The same caches of text, for another context and batch, and a budget of about so many tokens."""
        self.micro_batch_size, self.eval_tokens = self.options.micro_batch_size or 0, self.options.eval_tokens
        self._fit_micro_batches_to(module)
        self._preparation = Preparation(self.stage, self.settings, self.settings.data_folder, module.seq_len, tokens)
        self.data = self._preparation.opened(self.tokenizer, self.record or {})
        vars(self).pop("_sampler", None)

    def _fit_micro_batches_to(self, module: "StageModule") -> None:
        usual = default_micro_batch_size(find_device(self.settings.device), module.seq_len, module.model.config)
        self.micro_batch_size = min(self.micro_batch_size or usual, self.options.batch_size)

    def read_for(self, step: int | None) -> None:
        """Take in the further parts of a long stream that the step draws from or, without a step, all of them."""
        if self.data.unread:
            self.data = read_for_step(self._preparation, self.tokenizer, self.data, step)
            self.record = self.data.record()

    def reading_ahead(self) -> AbstractContextManager[None]:
        wanted = self.data.unread and (self.trainer is None or self.trainer.is_global_zero)
        return reading_ahead(self._preparation, self.tokenizer, self.data) if wanted else nullcontext()

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the caches anew, in `setup`."""
        state = {key: value for key, value in vars(self).items() if key not in ("data", "replay")}
        return state | ({} if self.record is None else {"_preparation": replace(self._preparation)})

    def train_dataloader(self) -> "_Steps":
        return _Steps(self)

    def micro_batches(self, step: int, accumulation: int = 1, rank: int = 0, world_size: int = 1) -> list[MicroBatch]:
        """This rank's `accumulation` micro-batches of that step."""
        self.read_for(step)
        examples = self.data.examples_of_step(step) + (self.replay.of_step(step) if self.replay else [])
        pieces = self.cut(examples, step)
        lengths = np.array([len(ids) - 1 for ids, _ in pieces])
        shared: dict[str, Any] = {
            "parts": accumulation * world_size,
            "step_tokens": int(lengths.sum()),
            "step_context": float(np.average(lengths, weights=lengths)),
            "step_supervised": (
                supervised := sum(len(ids) - 1 if on is None else int(on[1:].sum()) for ids, on in examples)
            ),
            "step_count": len(examples) if self.counts_examples else supervised,
            "negatives": self.negatives(examples, step),
        }
        room = self.micro_batch_size * self.data.seq_len if self.planned else 0  # else the Trainer's accumulation rules
        batches = self.laid_out(pieces[rank::world_size], room, accumulation)
        surplus = (sum(batch.inputs.numel() for batch in batches) - int(lengths[rank::world_size].sum())) * world_size
        shared |= {"step_padding": max(surplus, 0), "step_shared": min(max(-surplus, 0), shared["step_tokens"] - 1)}
        # DDP averages during the last backward pass, so that one must reach every weight, even on a rank without data.
        batches = batches or [MicroBatch.unsupervised(1)]
        batches = [MicroBatch.unsupervised(0)] * (accumulation - len(batches)) + batches
        seeds = np.random.SeedSequence([self.settings.seed, step, rank]).generate_state(accumulation).tolist()
        return [replace(batch, seed=seed, **shared) for batch, seed in zip(batches, seeds, strict=True)]

    def val_dataloader(self) -> UserList[MicroBatch]:
        """The sources take turns, so that `limit_val_batches` sees them all. Every rank gets as many batches."""
        turns = zip_longest(*map(self._validation_batches, self.data.val))
        batches = [batch for turn in turns for batch in turn if batch]
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        batches += [MicroBatch.unsupervised(0)] * (-len(batches) % world_size)
        return UserList(batches[rank::world_size])  # Lightning takes a plain list for a list of loaders

    def validation_groups(self, source: str) -> Iterator[list[Example]]:
        examples = self.data.val[source].for_scoring(self.eval_tokens and -(-self.eval_tokens // len(self.data.val)))
        for start in range(0, len(examples), VALIDATION_SEQUENCES_PER_PACK):
            yield examples[start : start + VALIDATION_SEQUENCES_PER_PACK]

    def _validation_batches(self, source: str) -> Iterator[MicroBatch]:
        for some in self.validation_groups(source):
            for batch in self.laid_out(some, self.micro_batch_size * self.data.seq_len, len(some)):
                yield replace(batch, source=source)

    def laid_out(self, examples: list[Example], room: int, count: int) -> list[MicroBatch]:
        """As micro-batches of up to `room` tokens, or larger ones if there would be more than `count`."""
        return _padded(examples, room, count, self.data.seq_len)

    @property
    def needs_padding(self) -> bool:
        """Compiled blocks would be compiled anew for each row's lengths."""
        module: Any = self.trainer and self.trainer.lightning_module
        return bool(module and (module.compiled or not attends_unpadded(module.model, module.precision)))

    def cut(self, examples: list[Example], step: int) -> list[Example]:
        return examples

    def negatives(self, examples: list[Example], step: int) -> Negatives | None:
        if not self._sampler:
            return None
        targets = np.concatenate([ids[1:] for ids, _ in examples], dtype=np.int64)
        return self._sampler.draw(torch.from_numpy(targets), (self.settings.seed, step))

    @cached_property
    def _sampler(self) -> NegativeSampler | None:
        if not (size := getattr(self.options, "sampled_softmax", None)):
            return None
        counts = np.bincount(self.data.sample_ids(COUNTED_FOR_NEGATIVES), minlength=self.vocab_size)
        return NegativeSampler(counts, size)


class PretrainDataModule(StageDataModule):
    """Full windows, one to a row."""

    stage = "pretrain"

    def cut(self, examples: list[Example], step: int) -> list[Example]:
        """A small model has little use for distant tokens, which cost time."""
        if not (length := self.settings.pretrain.short_context) or (step + 1) % WHOLE_WINDOWS_EVERY == 0:
            return examples
        return [Example(ids[at : at + length + 1]) for ids, _ in examples for at in range(0, len(ids) - 1, length)]


class SFTDataModule(StageDataModule):
    """Whole chats, several to a row."""

    stage = "sft"

    def laid_out(self, examples: list[Example], room: int, count: int) -> list[MicroBatch]:
        chats = math.ceil(len(examples) / count)  # in a micro-batch, if they are spread evenly
        if self.needs_padding:
            # Positions restart with each chat, so a row may be wider than the context where memory allows.
            width = self.data.seq_len * min(self.micro_batch_size, chats, 2)
            return _padded(examples, room, count, width, bucketed=True)
        longest = max((len(ids) - 1 for ids, _ in examples), default=0)
        return [MicroBatch.of(*row) for row in unpadded_rows(examples, max(room, chats * longest))]


def _padded(examples: list[Example], room: int, count: int, max_width: int, bucketed: bool = False) -> list[MicroBatch]:
    packed = pack(examples, max_width, bucketed)
    rows, width = packed.inputs.shape
    parts = packed.micro_batches(max(room, math.ceil(rows / count) * width))
    return [MicroBatch.of(*part, bucketed=bucketed) for part in parts]


class _Steps:
    """Endless, from the Trainer's `global_step` on, so that a resume needs no state of the loader."""

    def __init__(self, datamodule: StageDataModule) -> None:
        self.datamodule = datamodule

    def __iter__(self) -> Iterator[MicroBatch]:
        with self.datamodule.reading_ahead():
            yield from self._micro_batches()

    def _micro_batches(self) -> Iterator[MicroBatch]:
        trainer, make = self.datamodule.trainer, self.datamodule.micro_batches
        first = trainer.global_step if trainer else 0
        place = (trainer.accumulate_grad_batches, trainer.global_rank, trainer.world_size) if trainer else ()
        if not trainer or trainer.strategy.root_device.type in NO_IDLE_CORE:
            for step in count(first):
                yield from make(step, *place)
        with ThreadPoolExecutor(1) as reader:  # one step ahead of the device
            ready = make(first, *place)
            for step in count(first + 1):
                self.datamodule.read_for(step)  # it can change the budget, so all ranks must do it at the same step
                coming = reader.submit(make, step, *place)
                yield from ready
                ready = coming.result()
