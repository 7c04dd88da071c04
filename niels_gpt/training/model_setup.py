"""The model that a stage trains: a new one or a trained one, made ready for its device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace

import torch
from torch import nn
from torch.nn.utils import parametrize

from niels_gpt.common.memory import tune_allocator
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import ModelSettings, Settings, model_config
from niels_gpt.formats.load import open_model
from niels_gpt.other_families import TransformersModel
from niels_gpt.runs.checkpoint import SavedModel, read_checkpoint, saved_model
from niels_gpt.runs.folder import Run
from niels_gpt.runs.lineage import check_can_start, starting_checkpoint
from niels_gpt.runs.provenance import weights_sha256
from niels_gpt.runtime.bundle import sha256_file
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.lora import cast_frozen_weights
from niels_gpt.training.own_layers import check_changed_model

# `load_from_checkpoint` hands its model over here, since a subclass's constructor may take nothing but the settings.
being_restored: ContextVar[SavedModel | None] = ContextVar("being_restored", default=None)


def starting_model(settings: Settings, stage: str, accept_labels: bool = False) -> SavedModel | None:
    """The trained model that the stage starts from: that of the run's earlier stage, or `init`. None is a new one."""
    run = Run(settings.run_dir)
    if restored := being_restored.get():
        start = restored
    elif earlier := getattr(settings.stage(stage), "continues", None):
        folder = run.stage(earlier if (run.path / earlier).exists() else stage)  # it is moved once this is planned
        start = saved_model(checkpoint := read_checkpoint(folder.best), folder.best, settings.code)
        start.hashes = checkpoint["settings"][RECORD_KEY]["pretraining"]
    elif path := starting_checkpoint(run, stage, settings.init):
        start = saved_model(read_checkpoint(path), path, settings.code)
        start.hashes = f"{sha256_file(path)} {weights_sha256(start.model)}"
    elif settings.init:
        start = open_model(settings.init, settings.code, enable_thinking=settings.enable_thinking)
    else:
        check_can_start(run, stage, None)
        return None
    if start.tokenizer.chat_format.labels and not accept_labels:
        raise UserError(
            "The starting model is a specialist, which can only learn labels. Give --stage sft or, under your own "
            "Trainer, use api.ClassifierModule."
        )
    return start


def build_model(settings: Settings, start: SavedModel | None) -> tuple[Settings, GPT]:
    """The model, and the settings with its shape. Of a trained model, the settings choose only the dropout."""
    if start is None:
        model = new_model(model_config(settings), settings.seed)
    else:
        model, config = start.model, replace(start.model.config, dropout=settings.model.dropout)
        if isinstance(model, TransformersModel):
            model = TransformersModel(config, model.network)
        elif config != model.config:
            model = GPT.from_weights(config, model.state_dict(), "The model", code=start.code)
        settings = with_shape(settings, replace(config, model_code=None))
    if settings.code and model.config.transformers:
        raise UserError("--model-code changes only the families that niels-gpt computes itself. Leave it out.")
    if settings.code and not model.config.model_code:
        model.modify(settings.code, settings.seed)
        check_changed_model(model, settings.code)
    return settings, model.train()


def with_shape(settings: Settings, config: ModelConfig) -> Settings:
    if not settings.init and model_config(settings) == config:
        return settings
    shape = {key: value for key, value in config.to_dict().items() if key in ModelSettings.model_fields}
    return settings.model_copy(update={"model": ModelSettings(**shape | {"vocab_size": None})})


@torch.random.fork_rng([])
def new_model(config: ModelConfig, seed: int = 0) -> GPT:
    """A random model. Every block starts as the identity, because its output projections are zero."""
    torch.manual_seed(seed)
    model = GPT(config)
    for name, weight in model.blocks.named_parameters():
        if name.endswith(("proj.weight", "w2.weight")):
            nn.init.zeros_(weight)
        elif weight.dim() == 2:
            nn.init.normal_(weight, std=config.d_model**-0.5)
    if model.tok_emb is None:
        nn.init.normal_(model.lm_head.weight, std=0.02)
    else:
        nn.init.normal_(model.tok_emb.weight, std=1.0)
        nn.init.normal_(model.lm_head.weight, std=0.001)
    return model


def prepare_for_device(model: GPT, precision: PrecisionConfig, compiled: bool) -> None:
    tune_allocator(precision.device)
    cast_frozen_weights(model, precision.precision)
    if compiled:
        for block in model.blocks:  # they share one compilation, so depth costs no time
            block.compile()


@contextmanager
def eager_mode(compiled: bool) -> Iterator[None]:
    """A context for shapes that training never sees, on weights that stay as they are."""
    with torch.compiler.set_stance("force_eager") if compiled else nullcontext(), parametrize.cached():
        yield
