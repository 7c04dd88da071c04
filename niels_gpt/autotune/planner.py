"""Getting each stage of a command ready to train: its tokenizer, its caches, the choices of `auto`, and its module."""

from typing import Any, TextIO

from niels_gpt.autotune.finetune import plan_finetuning
from niels_gpt.autotune.pretrain import ModelSizer, outgrown
from niels_gpt.common.clock import clock
from niels_gpt.common.console import log, printable
from niels_gpt.config.files import yaml_text
from niels_gpt.config.settings import model_config
from niels_gpt.data.tokenizer import TextTokenizer, TooLittleTextError
from niels_gpt.runs.checkpoint import settings_of
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.execution import check_disk_space, choose_execution, fit_into_memory
from niels_gpt.training.lora import cast_frozen_weights
from niels_gpt.training.model_setup import starting_model
from niels_gpt.training.module import StageModule
from niels_gpt.training.stages import DATA_MODULES, build_module
from niels_gpt.training.trainer import TrainingJob

NEGLIGIBLE_SHARE = 0.02  # of a budget in time: if preparing the data takes no more, it is not taken off


class Planner:
    """Plans a command's stages in turn. `run_config` gains the choices of `auto` as they are made."""

    def __init__(self, run_config: RunConfig, module_classes: dict[str, type[StageModule]] | None = None) -> None:
        self.run_config = run_config
        self.module_classes = module_classes or {}  # a user's subclasses, by stage
        self._datamodules: dict[str, StageDataModule] = {}
        self._only_prepares = False

    def begin(self, stage: str) -> RunConfig:
        """Move on to `stage`, and return the config as it holds for that one."""
        self.run_config = self.run_config.for_stage(stage)
        return self.run_config

    def plan(self, stage: str, checkpoint: dict[str, Any] | None, started: float) -> TrainingJob:
        """The job of a new stage, or of the one that `checkpoint` resumes. Its clock began at `started`."""
        start, speed = None, None
        if checkpoint and stage == "pretrain" and (advice := outgrown(self.run_config, settings_of(checkpoint))):
            log(advice)
        if not checkpoint and is_open_to_auto(self.run_config, stage):
            if self.run_config.settings.init:
                start = starting_model(self.run_config.settings, stage, accept_labels=stage == "sft")
                self.run_config, speed = plan_finetuning(self.run_config, stage, start, self._seconds_since(started))
                self._datamodules.pop(stage, None)  # it was prepared for another batch size
            else:
                self._size_new_model(started)
            log("The plan: " + "\n  - ".join(self.run_config.auto.reasons))

        module_class = self.module_classes.get(stage)
        module = build_module(self.run_config.settings, stage, checkpoint, start, module_class)
        del start  # a user's module has opened that model again
        execution = choose_execution(module.settings, stage, checkpoint)
        cast_frozen_weights(module.model, execution.precision, checkpoint and checkpoint["state_dict"])
        stages_to_store = 0 if self._only_prepares else 1 + len(self._stages_after(stage))
        check_disk_space(module, stages_to_store, resumes=bool(checkpoint))  # before hours go into the data

        datamodule = self._datamodule(stage)
        datamodule.settings = module.settings  # they have the shape of a starting model
        if checkpoint and module.tokenizer:
            datamodule.resume(checkpoint, module.tokenizer, module.model.config)
        else:
            datamodule.prepare(module.tokenizer, module.model.config, speed)
        self._prepare_later_stages(stage, datamodule.tokenizer, module.model.config)
        for each in self._datamodules.values() if not self._only_prepares else ():
            each.check()
        del self._datamodules[stage]  # it will hold the Trainer, and so the model
        check_disk_space(module, stages_to_store, resumes=bool(checkpoint))  # the caches have taken their share
        execution = fit_into_memory(execution, module, datamodule.data)
        return TrainingJob(datamodule, execution, module, checkpoint["global_step"] if checkpoint else 0, module_class)

    def prepare_all(self) -> list[StageDataModule]:
        """The data that each of the stages would have if it began now."""
        self._only_prepares = True
        return [self.plan(self.run_config.stages[0], None, clock.now()).datamodule, *self._datamodules.values()]

    def _size_new_model(self, started: float) -> None:
        """Build the tokenizer and the caches for the whole budget, then size the model for what is left of it."""
        sizer, datamodule = ModelSizer(self.run_config), self._datamodule("pretrain")

        def prepare_data() -> None:
            self.run_config = sizer.config_for(plan := sizer.plan())
            datamodule.settings = self.run_config.settings
            datamodule.prepare(None, model_config(datamodule.settings), plan.tokens_per_second)

        try:
            prepare_data()
        except TooLittleTextError as error:
            if "tokenizer.vocab_size" in sizer.given:
                raise
            log(f"The text has few different words, and allows a vocabulary of only {error.fitting:,}.")
            sizer.fixed["tokenizer.vocab_size"] = error.fitting
            prepare_data()
        self._prepare_later_stages("pretrain", datamodule.tokenizer, model_config(datamodule.settings))
        budget, spent = datamodule.options.time, self._seconds_since(started)
        if budget and spent > budget * NEGLIGIBLE_SHARE:
            sizer.keep_tokenizer(datamodule.settings)
            self.run_config = sizer.config_for(plan := sizer.plan(spent))
            datamodule.resize(self.run_config.settings, plan.tokens)

    def _prepare_later_stages(self, stage: str, tokenizer: TextTokenizer, config: ModelConfig) -> None:
        """Read their data now, so that a fault in it does not wait for hours of training."""
        for later in self._stages_after(stage):
            if self._only_prepares or not self.run_config.run.stage(later).started:
                datamodule = self._datamodule(later)
                datamodule.prepare(tokenizer, config)
                tokenizer = datamodule.tokenizer

    def _datamodule(self, stage: str) -> StageDataModule:
        return self._datamodules.setdefault(stage, DATA_MODULES[stage](self.run_config.settings))

    def _stages_after(self, stage: str) -> list[str]:
        return self.run_config.stages[self.run_config.stages.index(stage) + 1 :]

    def _seconds_since(self, started: float) -> float:
        return 0.0 if self._only_prepares else clock.now() - started


def is_open_to_auto(run_config: RunConfig, stage: str) -> bool:
    """Whether `auto` plans the stage. It plans new pretraining, and each new stage of a run that has `init`."""
    settings, is_new = run_config.settings, run_config.starts_anew(stage) or not run_config.run.stage(stage).started
    return settings.auto and is_new and bool(settings.stage(stage).sources if settings.init else stage == "pretrain")


def with_choices(run_config: RunConfig) -> RunConfig:
    """The run config with the plan of `auto` for its first stage, for which all of the budget is ahead."""
    settings, stage = run_config.settings, run_config.stages[0]
    if not is_open_to_auto(run_config, stage):
        return run_config
    if settings.init:
        return plan_finetuning(run_config, stage, starting_model(settings, stage, accept_labels=stage == "sft"))[0]
    sizer = ModelSizer(run_config)
    return sizer.config_for(sizer.plan())


def show_plan(run_config: RunConfig, stream: TextIO | None) -> dict[str, Any]:
    """Print the plan, and the settings in the form of a config file. Nothing is written."""
    run_config = with_choices(run_config)
    values = run_config.settings.model_dump(exclude_defaults=True, exclude={"auto"})
    if stream:
        stream.writelines([*(f"# {printable(reason)}\n" for reason in run_config.auto.reasons), yaml_text(values)])
    return {"reasons": run_config.auto.reasons, "settings": values}
