"""The model that a stage starts from."""

from dataclasses import replace

import torch

from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import ModelSettings, Settings
from niels_gpt.config.validation import model_config
from niels_gpt.formats.loading import open_model
from niels_gpt.runs.checkpoint import SavedModel, read_checkpoint, saved_model
from niels_gpt.runs.folder import Run
from niels_gpt.runs.lineage import check_can_start, starting_checkpoint
from niels_gpt.runs.provenance import weights_sha256
from niels_gpt.runtime.checksums import sha256_file
from niels_gpt.runtime.model import GPT
from niels_gpt.training.recipe import new_model

TWIN_DISTANCE = 0.25  # as a share of the usual distance between rows


def starting_point(settings: Settings, stage: str) -> tuple[SavedModel | None, str | None]:
    """The trained model to start from, if any. If it is from an earlier stage of the run, also its hashes."""
    run = Run(settings.run_dir)
    if earlier := getattr(settings.stage(stage), "continues", None):
        folder = run.stage(earlier if (run.path / earlier).exists() else stage)  # it is moved once this is planned
        saved = saved_model(checkpoint := read_checkpoint(folder.best), folder.best)
        return saved, checkpoint["settings"][RECORD_KEY]["pretraining"]
    check_can_start(run, stage, settings.init)
    if path := starting_checkpoint(run, stage, settings.init):
        saved = saved_model(read_checkpoint(path), path)
        return saved, f"{sha256_file(path)} {weights_sha256(saved.model)}"
    return (open_model(settings.init, enable_thinking=settings.enable_thinking) if settings.init else None), None


def model_for(settings: Settings, start: SavedModel | None) -> tuple[Settings, GPT]:
    """A trained model's shape replaces that of the settings. Only its dropout is theirs to choose."""
    if start is None:
        torch.manual_seed(settings.seed)
        return settings, new_model(model_config(settings))
    model, config = start.model, replace(start.model.config, dropout=settings.model.dropout)
    if settings.init or model_config(settings) != config:
        shape = {key: value for key, value in config.to_dict().items() if key in ModelSettings.model_fields}
        settings = settings.model_copy(update={"model": ModelSettings(**shape | {"vocab_size": None})})
    return settings, model if config == model.config else GPT.from_weights(config, model.state_dict(), "The model")


@torch.no_grad()
def seed_stop_row(saved: SavedModel) -> None:
    """Let an unused stop id begin as a copy of the id that ends documents. Call it as fine-tuning on chats begins.

    Pretraining pushes all unused rows to one spot, far from every prediction, and fine-tuning is slow to undo that.
    An import does not do this itself, so that it gives the model's own logits.
    """
    model, stop, end = saved.model, saved.tokenizer.chat_format.stop_id, saved.tokenizer.chat_format.document_end
    if stop not in saved.untrained_ids:
        return
    head = model.lm_head.weight
    distances = torch.cdist(head[stop, None], head)[0]
    distances[[stop, end]] = torch.inf
    if distances.min() < TWIN_DISTANCE * distances.median():  # a row without a twin has been trained after all
        for table in (model.lm_head, model.tok_emb):
            if table is not None:
                table.weight[stop] = table.weight[end]
