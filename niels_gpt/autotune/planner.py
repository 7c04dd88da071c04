"""Getting each stage of a command ready to train: its tokenizer, its caches, the choices of `auto`, and its module."""

from typing import Any, TextIO

from niels_gpt.autotune.finetune import plan_finetuning
from niels_gpt.autotune.pretrain import ModelSizer, warn_if_outgrown
from niels_gpt.common.clock import clock
from niels_gpt.common.console import log, printable
from niels_gpt.config.files import yaml_text
from niels_gpt.config.settings import model_config
from niels_gpt.data.tokenizer import TextTokenizer, TooLittleTextError
from niels_gpt.runs.checkpoint import SavedModel, settings_of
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
    """Plans a command's stages in turn, and adds the choices of `auto` to `run_config`.

    The data of later stages is read along with the first one's, so that a fault in it does not wait for hours of
    training. The planner keeps their data modules until their turn.
    """

    def __init__(self, run_config: RunConfig) -> None:
        self.run_config = run_config
        self._datamodules: dict[str, StageDataModule] = {}

    def plan(
        self, stage: str, checkpoint: dict[str, Any] | None, started: float, module_class: type[StageModule] | None
    ) -> TrainingJob:
        """Return the job of a new stage, or of the one that `checkpoint` resumes. Its clock began at `started`."""
        run_config = self.run_config
        stages_left = run_config.stages[run_config.stages.index(stage) :]
        upcoming = [later for later in stages_left[1:] if not run_config.run.stage(later).started]
        start, speed = (None, None) if checkpoint else self._apply_auto(stage, upcoming, started)
        if checkpoint and stage == "pretrain":
            warn_if_outgrown(run_config, settings_of(checkpoint))

        module = build_module(run_config.settings, stage, checkpoint, start, module_class)
        del start  # A user's module has opened that model again.
        execution = choose_execution(module.settings, stage, checkpoint)
        cast_frozen_weights(module.model, execution.precision, checkpoint and checkpoint["state_dict"])
        check_disk_space(module, len(stages_left), resumes=bool(checkpoint))  # before hours go into the data

        self._prepare_data(module, checkpoint, speed, upcoming)
        for each in self._datamodules.values():
            each.check()
        datamodule = self._datamodules.pop(stage)  # It will hold the Trainer, and so the model.
        check_disk_space(module, len(stages_left), resumes=bool(checkpoint))  # The caches have taken their share.
        execution = fit_into_memory(execution, module, datamodule.data)
        return TrainingJob(datamodule, execution, module, checkpoint["global_step"] if checkpoint else 0, module_class)

    def prepare_all(self) -> list[StageDataModule]:
        """Return the data that each of the stages would have if it began now."""
        first, *later = self.run_config.stages
        start, speed = self._apply_auto(first, later, started=None)
        self._prepare_data(build_module(self.run_config.settings, first, None, start), None, speed, later)
        return list(self._datamodules.values())

    def _apply_auto(
        self, stage: str, later: list[str], started: float | None
    ) -> tuple[SavedModel | None, float | None]:
        """Let `auto` plan a new stage. Return the starting model and the tokens a second, if it has found them."""
        start, speed = None, None
        if is_open_to_auto(self.run_config, stage):
            if self.run_config.settings.init:
                start, speed = _choose_for_trained_model(self.run_config, stage, started)
                self._datamodules.pop(stage, None)  # It was prepared for another batch size.
            else:
                self._size_new_model(later, started)
            log("The plan: " + "\n  - ".join(self.run_config.auto.reasons))
        return start, speed

    def _size_new_model(self, later: list[str], started: float | None) -> None:
        """Build the tokenizer and the caches for the whole budget, then size the model for what is left of it."""
        sizer, datamodule = ModelSizer(self.run_config), self._datamodule("pretrain")

        def prepare_data() -> None:
            plan = sizer.choose()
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
        self._prepare_later_stages(later, datamodule.tokenizer, model_config(datamodule.settings))
        budget, spent = datamodule.options.time, _seconds_since(started)
        if budget and spent > budget * NEGLIGIBLE_SHARE:
            sizer.keep_tokenizer()
            plan = sizer.choose(spent)
            datamodule.resize(self.run_config.settings, plan.tokens)

    def _prepare_data(
        self, module: StageModule, checkpoint: dict[str, Any] | None, speed: float | None, later: list[str]
    ) -> None:
        """Build the tokenizer and the caches that the module's stage and the `later` ones lack."""
        datamodule, config = self._datamodule(module.stage), module.model.config
        datamodule.settings = module.settings  # They have the shape of a starting model.
        if checkpoint and module.tokenizer:
            datamodule.resume(checkpoint, module.tokenizer, config)
        else:
            datamodule.prepare(module.tokenizer, config, speed)
        self._prepare_later_stages(later, datamodule.tokenizer, config)

    def _prepare_later_stages(self, stages: list[str], tokenizer: TextTokenizer, config: ModelConfig) -> None:
        for datamodule in map(self._datamodule, stages):
            datamodule.prepare(tokenizer, config)
            tokenizer = datamodule.tokenizer  # Chats may add to its chat format.

    def _datamodule(self, stage: str) -> StageDataModule:
        return self._datamodules.setdefault(stage, DATA_MODULES[stage](self.run_config.settings))


def _seconds_since(started: float | None) -> float:
    return 0.0 if started is None else clock.now() - started


def is_open_to_auto(run_config: RunConfig, stage: str) -> bool:
    """Tell whether `auto` plans the stage. It plans new pretraining, and each new stage of a run that has `init`."""
    settings, is_new = run_config.settings, run_config.starts_anew(stage) or not run_config.run.stage(stage).started
    return settings.auto and is_new and bool(settings.stage(stage).sources if settings.init else stage == "pretrain")


def _choose_for_trained_model(
    run_config: RunConfig, stage: str, started: float | None
) -> tuple[SavedModel | None, float | None]:
    start = starting_model(run_config.settings, stage, accept_labels=stage == "sft")
    planned, speed = plan_finetuning(run_config, stage, start, _seconds_since(started))
    run_config.settings, run_config.auto = planned.settings, planned.auto
    return start, speed


def choose_without_data(run_config: RunConfig) -> None:
    """Add the choices of `auto` for the first stage and its whole budget, without building any caches."""
    stage = run_config.stages[0]
    if not is_open_to_auto(run_config, stage):
        return
    if run_config.settings.init:
        _choose_for_trained_model(run_config, stage, started=None)
    else:
        ModelSizer(run_config).choose()


def show_plan(run_config: RunConfig, stream: TextIO | None) -> dict[str, Any]:
    """Print the plan, and the settings in the form of a config file. Nothing is written."""
    choose_without_data(run_config)
    values = run_config.settings.model_dump(exclude_defaults=True, exclude={"auto"})
    if stream:
        stream.writelines([*(f"# {printable(reason)}\n" for reason in run_config.auto.reasons), yaml_text(values)])
    return {"reasons": run_config.auto.reasons, "settings": values}
