"""The Python API: the one public module.

The functions take their command's flags as keywords, and return what it reports. Progress goes to standard error.
A user's mistake raises `ValueError`. Heavy libraries are imported only when they are needed.
"""

import os
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Unpack

from niels_gpt.common.paths import PathLike, Paths, as_strings, user_path
from niels_gpt.config.flags import Flags
from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.export import export as export
from niels_gpt.fit import fit as fit
from niels_gpt.prepare import prepare as prepare
from niels_gpt.runs.run_config import resolve

if TYPE_CHECKING:
    from niels_gpt.training.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The modules, data modules and callbacks are imported on first use, since Lightning takes seconds."""
    if name[:1].isupper() and name in (public := resolve_name("niels_gpt.training.public")).__all__:
        return getattr(public, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load_settings(config: PathLike | None = None, **flags: Unpack[Flags]) -> Settings:
    """The settings that `fit` would use. A plan of `auto` is stored in the run, so that the next call gets the same."""
    run_config = resolve(config, flags)
    if run_config.settings.auto:
        from niels_gpt.autotune.planner import with_choices

        run_config = with_choices(run_config)
        if not run_config.run.stage(run_config.stages[0]).started:
            run_config.run.path.mkdir(parents=True, exist_ok=True)
            run_config.store()
    return run_config.settings


def evaluate(
    *,
    model: PathLike | None = None,
    text: Paths = None,
    chat: Paths = None,
    preferences: Paths = None,
    task: str | Sequence[str] | None = None,
    prompt_column: str | Sequence[str] | None = None,
    answer_column: str | Sequence[str] | None = None,
    system: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    device: str = "auto",
    quantize: str | None = None,
    predictions: PathLike | None = None,
) -> dict[str, Any]:
    """Measure a model, and return what `evaluate --json` prints."""
    from niels_gpt.pipeline.evaluating import evaluate

    texts = SourceSettings().model_copy(update={"path": as_strings(text), "encoding": encoding})
    columns = {"prompt_columns": as_strings(prompt_column), "answer_column": as_strings(answer_column) or None}
    chats = texts.model_copy(update={"path": as_strings(chat), "system": system, **columns})
    out = None if predictions is None else user_path(predictions)
    pairs = texts.model_copy(update={"path": as_strings(preferences), "system": system})
    return evaluate(
        _text(model),
        {"text": texts, "chat": chats, "preferences": pairs},
        as_strings(task),
        limit,
        device,
        quantize,
        out,
    )


def predict(
    *,
    model: PathLike | None = None,
    input: PathLike,
    out: PathLike,
    prompt_column: str | Sequence[str] | None = None,
    system: str | None = None,
    encoding: str | None = None,
    max_new_tokens: int | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Answer every row of a table. Return the file `out`, its `rows`, and how many got each of the `notes`."""
    from niels_gpt.pipeline.predicting import predict

    options = {"prompt_columns": as_strings(prompt_column), "system": system, "encoding": encoding}
    source = SourceSettings().model_copy(update={"path": as_strings(input), **options})
    return predict(_text(model), source, user_path(out), max_new_tokens, device)


def _text(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)
