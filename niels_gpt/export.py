"""Write a model as a folder that runs without the trainer."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import log, printable
from niels_gpt.common.paths import PathLike, user_path
from niels_gpt.config.flags import add_model_code_flag
from niels_gpt.runs.folder import Run, StageFolder, checkpoint_of
from niels_gpt.runtime.errors import UserError

if TYPE_CHECKING:
    from niels_gpt.formats.load import LoadedModel
    from niels_gpt.runs.checkpoint import SavedModel
    from niels_gpt.runs.scores import Scores

DTYPES = {
    "bundle": ["f32"],
    "transformers": ["f32", "f16", "bf16"],
    "gguf": ["f32", "f16", "bf16", "q8_0", "q4_0"],
    "peft": ["f32"],
}
# What an earlier export of each format is called, and the files by which it is known.
SIGNATURES = {
    "bundle": ("a bundle", {"inference.py", "model.safetensors"}),
    "transformers": ("a Transformers export", {"generation_config.json", "model.safetensors"}),
    "gguf": ("a GGUF export", {"model.gguf"}),
    "peft": ("a PEFT export", {"adapter_config.json", "adapter_model.safetensors"}),
}
ROUNDING_TOKENS = 4096  # both losses are of the same tokens, so a few show their difference


def export(
    *,
    run_dir: PathLike | None = None,
    model: "PathLike | LoadedModel | None" = None,
    model_code: PathLike | None = None,
    out: PathLike | None = None,
    format: str = "bundle",
    dtype: str | None = None,
    scores: PathLike | None = None,
    max_new_tokens: int | None = None,
) -> Path:
    """Write a model as a folder that runs without the trainer, and return that folder."""
    dtype = dtype or "f32"
    _check_format(format, dtype, max_new_tokens)
    if run_dir and model:
        raise UserError("Give either --run-dir or --model, not both.")
    model = model or run_dir or Run.newest().path
    if run_dir and not checkpoint_of(user_path(run_dir)):
        raise UserError(f"{run_dir} is not a run directory. Give the one that `fit` used, or use --model.")

    # These imports take seconds, so `--help` and a mistake in the flags are answered before them.
    from niels_gpt.formats.load import open_for_command
    from niels_gpt.formats.model_card import PRIVATE_WARNING, labels_notice
    from niels_gpt.runs.probe import refuse_changed_model
    from niels_gpt.runs.provenance import holds_private_data
    from niels_gpt.runs.scores import read_scores

    measured = None if scores is None else read_scores(user_path(scores))
    saved, name = open_for_command(model, model_code, format)
    path = user_path(name)
    if format in ("bundle", "gguf") and not saved.runs_in_a_bundle:
        part = "family" if saved.model.config.transformers else "chat template"
        raise UserError(
            f"--format {format} cannot hold this model's {part}. "
            "Use --format transformers. llama.cpp's convert_hf_to_gguf.py can make a GGUF of that folder."
        )
    if format != "bundle":
        refuse_changed_model(saved.model.config, format)
    _check_scores(measured, saved, path)
    if holds_private_data(saved.provenance):
        log(PRIVATE_WARNING)
    if notice := labels_notice(saved):
        log(notice)

    folder = user_path(out or ("bundle" if format == "bundle" else f"bundle-{format}"))
    saved.model.config = replace(saved.model.config, max_new_tokens=max_new_tokens)
    write_export(saved, path, folder, format, dtype, measured)
    if dtype != "f32":
        log(_rounding_cost(saved, path, format, dtype))
    return folder


def write_export(saved: "SavedModel", path: Path, out: Path, format: str, dtype: str, scores: "Scores | None") -> None:
    """Write the model, which was opened from `path`, into a new folder, and put that in the place of `out`."""
    from niels_gpt.formats.bundle import check_in_fresh_process, write_bundle
    from niels_gpt.formats.export_folder import check_replaceable, replacing, write_sums
    from niels_gpt.formats.hf.adapter import write_adapter
    from niels_gpt.formats.hf.writer import write_transformers
    from niels_gpt.formats.model_card import model_card

    check_replaceable(out, *SIGNATURES[format])
    card = model_card(saved, scores)
    with replacing(out, _run_of(path)) as folder:
        if format == "bundle":
            write_bundle(saved, folder, card)
        elif format == "transformers":
            write_transformers(saved, folder, card, dtype)
        elif format == "peft":
            write_adapter(saved, checkpoint_of(path) or path, folder, card)
        else:
            from niels_gpt.formats.gguf.writer import write_gguf  # only this format needs the `gguf` library

            write_gguf(saved, folder, card, dtype)
        write_sums(folder)
        if format == "bundle":
            check_in_fresh_process(saved, folder)


def _check_format(format: str, dtype: str, max_new_tokens: int | None) -> None:
    if format not in DTYPES:
        raise UserError(f"--format must be one of {', '.join(DTYPES)}, not {format!r}.")
    if dtype not in DTYPES[format]:
        if others := " or ".join(name for name in DTYPES if dtype in DTYPES[name]):
            raise UserError(f"This --dtype is for --format {others}; {format} takes {', '.join(DTYPES[format])}.")
        raise UserError(f"--dtype must be one of {', '.join(DTYPES[format])}, not {dtype!r}.")
    if max_new_tokens is not None and format != "bundle":
        raise UserError("--max-new-tokens is for bundles. The other formats have no cap.")


def _check_scores(scores: "Scores | None", saved: "SavedModel", path: Path) -> None:
    """Refuse the scores of other weights. Without any, point to those that the run keeps."""
    from niels_gpt.evaluation.held_out import stage_folder
    from niels_gpt.runs.provenance import weights_sha256
    from niels_gpt.runs.scores import kept_files

    if scores is None:  # they are not added unasked, since an export depends on its checkpoint and its options alone
        for stage in saved.stages[-1:]:
            if kept := kept_files(stage_folder(path, stage["stage"])).get(stage["figures"]["steps"]):
                log(f"To put this checkpoint's task scores on its model card, add --scores {kept}")
    elif scores.weights_sha256 != weights_sha256(saved.model):
        raise UserError(
            "The scores were measured on other weights than these: another model, or another step of this one. "
            "Run `evaluate --json` again, with the model that you export."
        )


def _run_of(path: Path) -> Run | None:
    """Return the run that `path` is, or whose stage or checkpoint it is. Its untouched exports may be replaced."""
    stage = StageFolder.named_by(path.resolve())
    run = stage.run if stage else Run(path)
    return run if run.settings_file.exists() else None


def _rounding_cost(saved: "SavedModel", path: Path, format: str, dtype: str) -> str:
    """Round the weights of `saved` in place, and say what that does to the validation loss of its last stage."""
    from niels_gpt.evaluation.held_out import TRAINED_ON, from_run
    from niels_gpt.evaluation.loss import loss_metrics

    if format == "gguf":
        from niels_gpt.formats.gguf.writer import round_weights
    else:
        from niels_gpt.formats.hf.writer import round_weights

    try:
        *_, (key, data) = from_run(saved, path).items()
    except UserError:
        return f"What rounding to {dtype} cost was not measured, since that needs a run's validation data."
    data = replace(data, max_tokens=ROUNDING_TOKENS // len(data.sources))
    before = loss_metrics(saved, data)
    round_weights(saved.model, dtype)
    after = loss_metrics(saved, data)
    return (
        f"Rounding to {dtype} takes the {'training' if key.endswith(TRAINED_ON) else 'held-out'} loss from "
        f"{before['loss']:.4f} to {after['loss']:.4f} ({after['loss'] - before['loss']:+.4f}), "
        f"on {after['tokens']:,} tokens."
    )


def parser() -> CommandParser:
    parser = CommandParser("export", __doc__, "--run-dir runs/auto --out bundle", "--format gguf --dtype q8_0")
    add = parser.add_argument
    add("--run-dir", metavar="DIR", help="the run to export (default: the newest in runs/)")
    add("--model", metavar="M", help="in its place, a run, checkpoint, bundle, Transformers folder or hub id")
    add_model_code_flag(parser)
    add("--out", metavar="DIR", help="the folder to write (default: bundle, or bundle-FORMAT)")
    add("--format", choices=DTYPES, default="bundle", help="what to write (default: bundle)")
    add("--dtype", choices=DTYPES["gguf"], help="of Transformers (the first three) or GGUF weights (default: f32)")
    add("--max-new-tokens", metavar="N", type=int, help="the longest answer that a bundle allows (default: 384)")
    add("--scores", metavar="FILE", help="what `evaluate --json` printed, for the model card")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), lambda args: print(printable(str(export(**vars(args))))), argv)


if __name__ == "__main__":
    sys.exit(main())
