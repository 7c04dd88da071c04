"""The work that a config asks of one device in pretraining, and how many tokens a `fit` of it gets through."""

import math
from dataclasses import replace

import numpy as np

from niels_gpt.autotune.sweep.records import Machine, Measurement
from niels_gpt.config.settings import Settings
from niels_gpt.config.validation import model_config, sequence_length
from niels_gpt.formats.loading import open_model
from niels_gpt.training.callbacks.cadence import MIN_STEPS_BETWEEN_VALIDATIONS, VALIDATIONS
from niels_gpt.training.datamodule import MIN_VALIDATION_TOKENS, VALIDATION_SHARE
from niels_gpt.training.flops import flops_per_token
from niels_gpt.training.measure import random_ids
from niels_gpt.training.model_setup import with_shape
from niels_gpt.training.speed import count_parameters
from niels_gpt.training.speedups.short_context import FULL_LENGTH_EVERY

STEP_OPTIONS = {"batch_size", "optimizer", "lora_rank", "sampled_softmax", "short_context"}


class Workload:
    def __init__(self, settings: Settings, machine: Machine) -> None:
        config = open_model(settings.init).model.config if settings.init else model_config(settings)
        self.model, self.machine = replace(config, dropout=settings.model.dropout), machine
        self.settings = settings = with_shape(settings, self.model)
        self.parameters = count_parameters(self.model)
        self.seq_len = sequence_length(settings, "pretrain")
        self.step_tokens = settings.pretrain.batch_size * self.seq_len
        self.ranks = 1 if machine.device == "cpu" else settings.devices  # CPU ranks share the cores
        self.rows = math.ceil(settings.pretrain.batch_size / self.ranks)  # this device's share of the batch

    def identity(self) -> str:
        """All that a measurement depends on."""
        options = self.settings.pretrain.model_dump(include=STEP_OPTIONS)
        return repr((self.machine.identity, self.model, self.seq_len, self.rows, options, self.settings.self_check))

    def flops_per_token(self) -> int:
        options, head_rows = self.settings.pretrain, self.model.vocab_size
        if options.sampled_softmax:
            own = np.unique(random_ids(head_rows, options.batch_size, self.seq_len))
            head_rows = min(head_rows, options.sampled_softmax + len(own))
        short = options.short_context or self.seq_len
        context = short + (self.seq_len - short) / FULL_LENGTH_EVERY
        return flops_per_token(self.model, head_rows, context, frozen=bool(options.lora_rank))

    def estimated_tokens(self, measured: Measurement, seconds: float) -> int:
        """After all else that `fit` spends time on. Its tokenizer and caches are ready, and its text lasts."""
        options, machine, step = self.settings.pretrain, self.machine, measured.step_seconds
        affordable = max(seconds / step * self.step_tokens * VALIDATION_SHARE, MIN_VALIDATION_TOKENS)
        evaluating = (
            min(options.eval_tokens or math.inf, affordable) / self.ranks * measured.scoring_seconds_per_token
            + len(options.sample_prompts) * options.sample_tokens * measured.sampling_seconds_per_token
        )
        saving_best = measured.weight_bytes / machine.disk_bytes_per_second
        saving_last = saving_best + measured.optimizer_bytes / machine.disk_bytes_per_second
        evaluating_and_saving = evaluating + saving_best + saving_last

        # A run with a budget in time evaluates before its first step and after its last.
        left = seconds - machine.start_seconds - measured.warm_up_seconds - evaluating - evaluating_and_saving
        if options.eval_every:
            between_evaluations = options.eval_every * step
            step += evaluating_and_saving / options.eval_every
        else:
            between_evaluations = max(seconds / VALIDATIONS, MIN_STEPS_BETWEEN_VALIDATIONS * step)
            left -= min(VALIDATIONS - 1, max(left, 0) // between_evaluations) * evaluating_and_saving
        left -= seconds / between_evaluations * (between_evaluations // options.checkpoint_time) * saving_last
        if options.checkpoint_every:
            step += saving_last / options.checkpoint_every
        return int(max(1.0, left / step) * self.step_tokens)  # a stage takes at least one step
