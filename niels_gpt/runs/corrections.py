"""Reads a table that `predict` wrote, and the user corrected, by the columns of the model that is to learn from it."""

from niels_gpt.common.paths import user_path
from niels_gpt.config.settings import Values
from niels_gpt.data.readers.predictions import PREDICTION
from niels_gpt.data.readers.prompts import corrected_answers, has_columns
from niels_gpt.data.records import TableColumns
from niels_gpt.runs.folder import Run, checkpoint_of
from niels_gpt.runs.provenance import checked_provenance


def corrected_columns(source: Values, run: Run, init: str | None) -> Values:
    """Return the settings that name the columns of a source of chats, if it is such a table."""
    path, encoding = next(iter(source["path"]), ""), source.get("encoding")
    if source.get("answer_column") or not (path and user_path(path).is_file()):
        return {}
    is_predicted = has_columns(path, encoding, {"prompt_columns": [], "answer_column": PREDICTION})
    if not (is_predicted and (columns := _remembered_columns(run, init))):
        return {}
    columns["prompt_columns"] = source.get("prompt_columns") or columns["prompt_columns"]
    answers = corrected_answers(path, encoding, columns)
    return {**columns, "answer_column": answers} if answers else {}


def _remembered_columns(run: Run, init: str | None) -> TableColumns | None:
    """Return the columns that the run's own model remembers, or else the run or checkpoint that it starts from."""
    from niels_gpt.runs.checkpoint import read_checkpoint  # it imports torch

    path = run.stage("sft").best
    if init and not path.is_file():
        path = checkpoint_of(user_path(init)) or user_path(init)
    if not path.is_file():
        return None
    return checked_provenance(read_checkpoint(path).get("provenance"), path).get("task", {}).get("columns")
