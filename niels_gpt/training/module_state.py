"""What a module puts into a checkpoint, and how it goes on from one, under any Trainer."""

import platform
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule, Trainer

from niels_gpt import __version__
from niels_gpt.common.paths import PathLike, user_path
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.flags import read_model_code
from niels_gpt.config.settings import Settings, StageSettings
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.data.tokenizer_store import pin_tokenizer
from niels_gpt.runs.checkpoint import probe_of, read_checkpoint, saved_model, settings_of
from niels_gpt.runs.folder import RUNS, Run
from niels_gpt.runs.migrations import FORMAT_VERSION, migrate
from niels_gpt.runs.probe import LONG, SHORT, Probe, check_probe, take_probe
from niels_gpt.runs.provenance import ChatTask, Provenance, Stage, checked_provenance
from niels_gpt.runs.records import StageRecord, TrainState
from niels_gpt.runtime.errors import UserError, check_format_version
from niels_gpt.runtime.model import GPT
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.lora import cast_frozen_weights, describe_parameters
from niels_gpt.training.model_setup import being_restored, eager_mode
from niels_gpt.training.optim import Recipe, is_our_optimizer
from niels_gpt.training.own_layers import is_changed
from niels_gpt.training.own_module import identity

LIBRARIES = ("torch", "lightning", "sentencepiece", "tokenizers", "safetensors", "numpy", "datasets")


class StatefulModule(LightningModule):
    """The half of `StageModule` that saves and loads. A checkpoint alone is enough to export its model."""

    stage: ClassVar[str]
    settings: Settings
    model: GPT
    tokenizer: TextTokenizer | None
    provenance: Provenance  # of the starting model
    start_hashes: str | None  # of the earlier stage's checkpoint, to tell later whether that has changed
    state: TrainState
    val_metrics: dict[str, Any]
    seq_len: int
    compiled: bool
    precision: PrecisionConfig
    precision_reason = "as the Trainer was set up"
    reproducible = False  # `fit` sets this where the settings alone decide the weights
    loaded_from: dict[str, Any] | None = None  # what `load_from_checkpoint` read, without the tensors
    _provenance_at_end: Provenance | None = None
    _expected: Probe | None = None  # of the checkpoint whose weights are about to be loaded

    @property
    def options(self) -> StageSettings:
        """This stage's section of the settings."""
        return self.settings.stage(self.stage)

    @property
    def recipe(self) -> Recipe:
        raise NotImplementedError

    @property
    def datamodule(self) -> StageDataModule:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, StageDataModule) or datamodule.stage != self.stage:
            raise UserError(f"{type(self).__name__} needs its own data module: give the Trainer datamodule=.")
        return datamodule

    def remembered_task(self) -> ChatTask:
        """What the model remembers of its training data, such as the columns of a table."""
        return {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is None:
            raise UserError("This strategy trained in other processes. Save there with ModelCheckpoint, or use 'ddp'.")
        checkpoint |= {
            "format_version": FORMAT_VERSION,
            "model_config": self.model.config.to_dict(),
            "tokenizer": self.datamodule.tokenizer.to_dict(),
            "provenance": self._provenance_so_far(),
            "settings": self.resolved_settings(),
            "tally": self.state.model_dump(),
            "probe": self._probe(checkpoint["state_dict"]).model_dump() if self.trainer.is_global_zero else None,
        }
        given = checkpoint.get("hyper_parameters", {})  # a subclass's. The settings are there already, as plain values
        checkpoint["hyper_parameters"] = {key: value for key, value in given.items() if not isinstance(value, Settings)}
        if self.trainer.is_global_zero:
            pin_tokenizer(self.datamodule.settings.data_folder)

    def _probe(self, state_dict: dict[str, Any]) -> Probe:
        """The model's outputs with the weights that are being saved, which a callback may have averaged."""
        weights = {key.removeprefix("model."): x for key, x in state_dict.items() if key.startswith("model.")}
        length = LONG if is_changed(self.model) and not self.model.config.transformers else SHORT
        with eager_mode(self.compiled):
            return take_probe(self.model, min(self.seq_len, length), weights)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load the weights and, if they are a checkpoint's, require the model that they were saved from."""
        expected, self._expected = self._expected, None
        result = super().load_state_dict(*args, **kwargs)
        with eager_mode(self.compiled):
            check_probe(self.model, expected, "The checkpoint")
        return result

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._expected = probe_of(checkpoint)
        if not self._trainer:  # as in `load_from_checkpoint`
            return
        check_format_version(checkpoint.get("format_version"), FORMAT_VERSION, "The checkpoint")
        migrate(checkpoint)
        provenance = checked_provenance(checkpoint["provenance"], "The checkpoint")
        self.provenance = provenance | {"stages": provenance["stages"][:-1]}
        self.tokenizer = TextTokenizer.from_dict(checkpoint["tokenizer"], "The checkpoint")
        self.state = TrainState.model_validate(checkpoint["tally"])
        self.start_hashes = checkpoint["settings"][RECORD_KEY]["pretraining"]
        self.datamodule.restore(checkpoint, self.settings, self.tokenizer, self.model.config)
        cast_frozen_weights(self.model, self.precision.precision, checkpoint["state_dict"])
        checkpoint.pop("loops", None)
        if self.trainer.state.fn == "fit":
            _set_loop_counters(self.trainer, checkpoint["global_step"])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: PathLike,
        map_location: Any = None,
        strict: bool = True,
        weights_only: Any = True,
        model_code: PathLike | None = None,
        **kwargs: Any,
    ) -> Self:
        """A module with the checkpoint's weights, from that file alone. It is always read with `weights_only`."""
        path = user_path(checkpoint_path).absolute()
        checkpoint, run = read_checkpoint(path), Run(path.parent.parent)
        settings = kwargs.pop("settings", None) or settings_of(checkpoint).in_run(
            run.path if run.exists() else RUNS / path.stem
        )
        settings = settings.in_run(settings.run_dir, read_model_code(model_code) or settings.code)
        from_this_file = settings.with_stage("sft", continues=None).model_copy(update={"init": str(path)})
        same_stage = checkpoint["provenance"]["stages"][-1]["stage"] == cls.stage
        # A subclass has yet to make its changes, so then the outputs are compared later, in `load_state_dict`.
        unchecked = same_stage and not settings.code
        token = being_restored.set(saved_model(checkpoint | {"probe": None}, path) if unchecked else None)
        try:
            module = cls(from_this_file, **checkpoint.get("hyper_parameters", {}) | kwargs)
        finally:
            being_restored.reset(token)
        if same_stage:
            module.settings = settings
            module.loaded_from = {key: checkpoint[key] for key in ("settings", "global_step")}
            module.on_load_checkpoint(checkpoint)
            module.load_state_dict(checkpoint["state_dict"], strict)  # with its adapters, and a subclass's layers
        return module.to(map_location) if map_location else module

    def on_train_end(self) -> None:
        self._provenance_at_end = self._provenance_so_far()

    def begin_stage(self) -> None:
        """Under a second Trainer, what the module has learned so far becomes an earlier stage."""
        if self.state.tokens and not self.trainer.global_step:
            self.provenance, self.state = self._provenance_at_end or self.provenance, TrainState()
            self._provenance_at_end = None

    def _provenance_so_far(self) -> Provenance:
        data = self.datamodule.data
        metrics: Any = {"steps": self.global_step, "tokens": self.state.tokens, **self.val_metrics}
        metrics.pop("val_sources", None)  # their names come from local files
        stage = Stage(
            stage=self.stage, seq_len=data.seq_len, figures=metrics, held_out=data.held_out, sources=data.credits()
        )
        if not self.reproducible:
            stage["own_code"] = True
        return self.provenance | {"stages": [*self.provenance["stages"], stage], "task": self.remembered_task()}

    def resolved_settings(self) -> dict[str, Any]:
        """The settings, with what was found or chosen under `record`."""
        precision, datamodule = self.precision, self.datamodule
        others = [type(each).__name__ for each in self.trainer.optimizers if not is_our_optimizer(each)]
        record = {
            "stage": self.stage,
            "versions": library_versions(),
            "device": precision.device.type,
            "device_name": precision.device_name,
            "ranks": self.trainer.world_size,
            "threads": torch.get_num_threads(),
            "precision": precision.precision,
            "precision_reason": self.precision_reason,
            "explicit_mask": self.model.explicit_mask,
            "compiled": self.compiled,
            "model": self.model.config.to_dict(),
            **({"model_code_sha256": self.settings.code.sha256} if self.settings.code else {}),
            **identity(type(self)),
            "parameters": describe_parameters(self),
            "seq_len": self.seq_len,
            "micro_batch_size": datamodule.micro_batch_size,
            "activation_checkpointing": self.model.activation_checkpointing,
            "recipe": {"optimizer": others[0]} if others else asdict(self.recipe),
            "eval_tokens": datamodule.eval_tokens,
            "pretraining": self.start_hashes,
            "tokenizer_sha256": datamodule.tokenizer.sha256,
            "caches": datamodule.record,
            "data": datamodule.data.table,
        }
        checked = StageRecord.model_validate(record).model_dump(exclude_unset=True)
        return self.settings.model_dump() | {RECORD_KEY: checked}


def _set_loop_counters(trainer: Trainer, step: int) -> None:
    """Lightning's stored counters are in micro-batches, so they would only fit the same accumulation."""
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped = step
    for counters, count in (
        (loop.automatic_optimization.optim_progress.optimizer.step.total, step),
        (loop.batch_progress.total, step * trainer.accumulate_grad_batches),
    ):
        counters.load_state_dict(dict.fromkeys(counters.state_dict(), count))


@cache
def library_versions() -> dict[str, str]:
    versions = {"niels-gpt": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # only hub sources need `datasets`
            versions[name] = version(name)
    return versions
