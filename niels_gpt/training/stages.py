"""The module and the data module of each stage. `config/stages.py` says what else a stage is."""

from dataclasses import replace
from typing import Any

import torch

from niels_gpt.config.settings import Settings
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runs.checkpoint import SavedModel, saved_model
from niels_gpt.runs.folder import Run
from niels_gpt.training.classifier import ClassifierModule, has_labels, with_labels
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.dpo import DPODataModule, DPOModule
from niels_gpt.training.grpo import GRPODataModule, GRPOModule
from niels_gpt.training.model_setup import starting_model
from niels_gpt.training.module import StageModule
from niels_gpt.training.pretrain import PretrainDataModule, PretrainModule
from niels_gpt.training.sft import SFTDataModule, SFTModule

MODULES: dict[str, type[StageModule]] = {
    each.stage: each for each in (PretrainModule, SFTModule, DPOModule, GRPOModule)
}
DATA_MODULES: dict[str, type[StageDataModule]] = {
    each.stage: each for each in (PretrainDataModule, SFTDataModule, DPODataModule, GRPODataModule)
}


def build_module(
    settings: Settings,
    stage: str,
    checkpoint: dict[str, Any] | None = None,
    start: SavedModel | None = None,
    module_class: type[StageModule] | None = None,
) -> StageModule:
    """The module of a new stage, or of the one that `checkpoint` resumes. `start` saves opening that model again."""
    if module_class:
        return _build_subclass(module_class, settings, checkpoint)
    if checkpoint:
        saved = saved_model(checkpoint, Run(settings.run_dir).stage(stage).last, settings.code)
        kind = ClassifierModule if has_labels(saved) else MODULES[stage]
        return kind(settings, replace(saved, stages=saved.stages[:-1]))
    start = start or starting_model(settings, stage, accept_labels=stage == "sft")
    if start and stage == "sft" and (settings.sft.label_layers or has_labels(start)):
        return ClassifierModule(settings, with_labels(start, settings))
    return MODULES[stage](settings, start)


@torch.random.fork_rng([])
def _build_subclass(cls: type[StageModule], settings: Settings, checkpoint: dict[str, Any] | None) -> StageModule:
    """Build a user's module as for a stock Trainer: from the settings alone. Lightning loads a checkpoint into it."""
    torch.manual_seed(settings.seed)  # for any layers that it adds
    module = cls(settings)
    if checkpoint:
        module.tokenizer = TextTokenizer.from_dict(checkpoint["tokenizer"], "The checkpoint")
    return module
