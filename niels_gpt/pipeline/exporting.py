"""What `export` does for every format: it checks the model, and says what rounding cost it."""

from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from niels_gpt.common.console import log
from niels_gpt.common.paths import user_path
from niels_gpt.evaluation.held_out import TRAINED_ON, from_run
from niels_gpt.evaluation.scoring import loss_metrics
from niels_gpt.evaluation.training_data import stage_folder
from niels_gpt.formats.bundle.exporting import export_bundle
from niels_gpt.formats.hf.adapter_export import export_adapter
from niels_gpt.formats.hf.exporting import TORCH_DTYPES, export_transformers
from niels_gpt.formats.loading import open_model
from niels_gpt.formats.model_card import PRIVATE_WARNING, labels_notice
from niels_gpt.formats.weights import tensor_map
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.folder import Run, StageFolder, checkpoint_of
from niels_gpt.runs.provenance import holds_private_data, weights_sha256
from niels_gpt.runs.scores import Scores, kept_files, read_scores
from niels_gpt.runtime.errors import UserError

DTYPES = {
    "bundle": ["f32"],
    "transformers": list(TORCH_DTYPES),
    "gguf": ["f32", "f16", "bf16", "q8_0", "q4_0"],
    "peft": ["f32"],
}
ROUNDING_TOKENS = 8192  # both losses are of the same tokens, so a few show their difference


def export(
    run_dir: str | None,
    model: str | None,
    out: str | None,
    format: str,
    dtype: str | None,
    scores: str | None,
    max_new_tokens: int | None,
) -> Path:
    if run_dir and model:
        raise UserError("Give either --run-dir or --model, not both.")
    if format not in DTYPES:
        raise UserError(f"--format must be one of {', '.join(DTYPES)}, not {format!r}.")
    if (dtype := dtype or "f32") not in DTYPES[format]:
        if others := " or ".join(name for name in DTYPES if dtype in DTYPES[name]):
            raise UserError(f"This --dtype is for --format {others}; {format} takes {', '.join(DTYPES[format])}.")
        raise UserError(f"--dtype must be one of {', '.join(DTYPES[format])}, not {dtype!r}.")
    if max_new_tokens is not None and format != "bundle":
        raise UserError("--max-new-tokens is for bundles. The other formats have no cap.")

    name = model or run_dir or str(Run.newest().path)
    path = user_path(name)
    if run_dir and not checkpoint_of(path):
        raise UserError(f"{run_dir} is not a run directory. Give the one that `fit` used, or use --model.")
    measured = None if scores is None else read_scores(user_path(scores))
    saved = open_model(name, strict=True, for_export=True)
    check_scores(measured, saved, path)
    if holds_private_data(saved.provenance):
        log(PRIVATE_WARNING)
    if notice := labels_notice(saved):
        log(notice)
    folder = user_path(out or ("bundle" if format == "bundle" else f"bundle-{format}"))
    origin = _origin(path)
    if format == "bundle":
        saved.model.config = replace(saved.model.config, max_new_tokens=max_new_tokens)
        export_bundle(saved, folder, measured, origin)
    elif format == "transformers":
        export_transformers(saved, folder, measured, origin, dtype)
    elif format == "peft":
        export_adapter(saved, checkpoint_of(path) or path, folder, measured, origin)
    else:
        from niels_gpt.formats.gguf.exporting import export_gguf  # Only this format needs the `gguf` library.

        export_gguf(saved, folder, dtype, measured, origin)
    if dtype != "f32":
        log(_rounding_cost(saved, path, format, dtype))
    return folder


@torch.no_grad()
def _rounding_cost(saved: SavedModel, path: Path, format: str, dtype: str) -> str:
    """On the validation data of the model's last stage. It leaves the weights of `saved` rounded."""
    try:
        *_, (key, data) = from_run(saved, path).items()
    except UserError:
        return f"What rounding to {dtype} cost was not measured, since that needs a run's validation data."
    data = replace(data, max_tokens=ROUNDING_TOKENS // len(data.sources))
    before = loss_metrics(saved, data)
    weights = saved.model.state_dict()
    if format == "gguf":
        from niels_gpt.formats.gguf.weights import rounded

        for name, weight in weights.items():
            weight.copy_(rounded(weight, dtype, name == "lm_head.weight"))
    else:  # that file holds Granite's and Gemma's weights without their multipliers
        for piece in chain.from_iterable(tensor_map(saved.model.config).values()):
            piece.store(weights[piece.ours], piece.undone(weights[piece.ours]).to(TORCH_DTYPES[dtype]))
    after = loss_metrics(saved, data)
    return (
        f"Rounding to {dtype} takes the {'training' if key.endswith(TRAINED_ON) else 'held-out'} loss from "
        f"{before['loss']:.4f} to {after['loss']:.4f} ({after['loss'] - before['loss']:+.4f}), "
        f"on {after['tokens']:,} tokens."
    )


def _origin(path: Path) -> Run | None:
    """Return the run that `path` is, or whose stage or checkpoint it is. Its untouched exports may be replaced."""
    stage = StageFolder.named_by(path.resolve())
    run = stage.run if stage else Run(path)
    return run if run.settings_file.exists() else None


def check_scores(scores: Scores | None, saved: SavedModel, path: Path) -> None:
    """Scores that a run keeps are only pointed out: an export depends on its checkpoint and its options alone."""
    if scores is None:
        for stage in saved.stages[-1:]:
            if kept := kept_files(stage_folder(path, stage["stage"])).get(stage["figures"]["steps"]):
                log(f"To put this checkpoint's task scores on its model card, add --scores {kept}")
    elif scores.weights_sha256 != weights_sha256(saved.model):
        raise UserError(
            "The scores were measured on other weights than these: another model, or another step of this one. "
            "Run `evaluate --json` again, with the model that you export."
        )
