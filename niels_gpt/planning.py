"""Deciding a stage: the model that it starts from, its data, its precision and its rates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from niels_gpt.checkpoint import SavedModel, read_checkpoint, saved_model
from niels_gpt.configuration import Request, model_config, sequence_length
from niels_gpt.data.preparation import Preparation
from niels_gpt.data.stage_data import StageData
from niels_gpt.formats.loading import open_model
from niels_gpt.runtime.errors import UserError, read_json_object
from niels_gpt.runtime.model import GPT
from niels_gpt.settings import ModelSettings, StageName
from niels_gpt.settings_files import RECORD_KEY
from niels_gpt.storage import write_json
from niels_gpt.training.machine import default_micro_batch_size, measure_tokens_per_second
from niels_gpt.training.plan import StagePlan
from niels_gpt.training.policy import Policy, choose_policy
from niels_gpt.training.recipe import choose_recipe, new_model


@dataclass
class Planner:
    request: Request

    @cached_property
    def policy(self) -> Policy:
        return choose_policy(self.request.settings.device, self.request.settings.precision)

    def new_stage(self, stage: StageName, start: SavedModel | None = None) -> StagePlan:
        """`start` stands in for the pretraining that has yet to happen, when SFT's data is checked ahead of it."""
        pretrain_steps = None
        if start is None:
            start, pretrain_steps = self._starting_point(stage)
        if start is None:
            torch.manual_seed(self.request.settings.seed)
            model = new_model(model_config(self.request.settings))
        else:
            model = self._adopt(start.model)
        micro_batch_size = self._micro_batch_size(stage, model, None)
        data, tokenizer = self._preparation(stage, model, micro_batch_size).fresh(start.tokenizer if start else None)
        start = replace(start, model=model) if start else SavedModel(model, tokenizer)
        return self._plan(stage, start, data, self.policy, micro_batch_size, pretrain_steps)

    def resumed_stage(self, stage: StageName, checkpoint: dict[str, Any]) -> StagePlan:
        record, policy = checkpoint["settings"][RECORD_KEY], self.policy
        start = saved_model(checkpoint, self.request.run.stage(stage).last)
        start = replace(start, model=self._adopt(start.model), stages=start.stages[:-1])
        same_device = record["device_name"] == policy.device_name
        if same_device and self.request.settings.precision == checkpoint["settings"]["precision"]:
            policy = replace(policy, precision=record["precision"], reason=record["precision_reason"])
        micro_batch_size = self._micro_batch_size(
            stage, start.model, record["micro_batch_size"] if same_device else None
        )
        data = self._preparation(stage, start.model, micro_batch_size).as_recorded(start.tokenizer, record["caches"])
        plan = self._plan(stage, start, data, policy, micro_batch_size, record["pretrain_steps"])
        return replace(plan, first_step=checkpoint["global_step"])

    def check_starting_point(self) -> None:
        best = self.request.run.stage("pretrain").best
        if not (self.request.settings.init or best.exists()):
            raise UserError(
                f"SFT needs a model to start from, and {best} does not exist. "
                "Run --stage pretrain first, or give --init."
            )

    def _plan(
        self,
        stage: StageName,
        start: SavedModel,
        data: StageData,
        policy: Policy,
        micro_batch_size: int,
        pretrain_steps: int | None,
    ) -> StagePlan:
        settings, folder = self.request.settings, self.request.run.stage(stage)
        recipe = choose_recipe(settings.stage(stage), start)
        return StagePlan(stage, settings, folder, start, data, policy, recipe, micro_batch_size, pretrain_steps)

    def _starting_point(self, stage: StageName) -> tuple[SavedModel | None, int | None]:
        """The trained model to start from, if any, and the steps of this run's pretraining if it is that."""
        init, pretrain = self.request.settings.init, self.request.run.stage("pretrain")
        if stage == "sft" and pretrain.best.exists():
            checkpoint = read_checkpoint(pretrain.best)
            if not init or init == checkpoint.get("settings", {}).get("init"):
                latest = read_checkpoint(pretrain.last) if pretrain.started else checkpoint
                return saved_model(checkpoint, pretrain.best), latest["global_step"]
        if stage == "sft":
            self.check_starting_point()
        return (open_model(init) if init else None), None

    def _adopt(self, model: GPT) -> GPT:
        """A trained model's shape replaces that of the settings. Only its dropout is theirs to choose."""
        settings = self.request.settings
        config = replace(model.config, dropout=settings.model.dropout)
        given = config.to_dict()
        for key, value in settings.model.model_dump().items():
            if f"model.{key}" in self.request.overridden and value not in (None, given[key]):
                raise UserError(
                    f"model.{key} cannot be {value}: the model that this stage starts from has {given[key]}."
                )
        if settings.init or model_config(settings) != config:
            shape = {key: given[key] for key in ModelSettings.model_fields if key != "vocab_size"}
            self.request.settings = settings.model_copy(update={"model": ModelSettings(**shape)})
        return model if config == model.config else GPT.from_weights(config, model.state_dict(), "The model")

    def _micro_batch_size(self, stage: StageName, model: GPT, stored: int | None) -> int:
        options, seq_len = self.request.settings.stage(stage), sequence_length(self.request.settings, stage)
        size = options.micro_batch_size or stored or default_micro_batch_size(self.policy.device, seq_len, model)
        return min(size, options.batch_size)

    def _preparation(self, stage: StageName, model: GPT, micro_batch_size: int) -> Preparation:
        settings = self.request.settings
        seq_len, seconds = sequence_length(settings, stage), settings.stage(stage).time
        expected_tokens = seconds and seconds * self._tokens_per_second(model, micro_batch_size, seq_len)
        return Preparation(stage, settings, self.request.run.data_folder(settings), seq_len, expected_tokens)

    def _tokens_per_second(self, model: GPT, micro_batch_size: int, seq_len: int) -> float:
        """Measured once for a run, so that `prepare` and `fit` agree on how much data to read."""
        path = self.request.run.path / "speed.json"
        parameters = sum(weight.numel() for weight in model.parameters())
        key = f"{self.policy.device_name}, {self.policy.precision}, {parameters} parameters"
        speeds = read_json_object(path) if path.exists() else {}
        if not isinstance(speeds.get(key), float):
            speeds[key] = measure_tokens_per_second(model, self.policy, micro_batch_size, min(seq_len, 512))
            write_json(path, speeds)
        return speeds[key]
