"""The functions of the API that have no command: loading a model, and loading settings."""

import gc
import importlib
import sys
from typing import TYPE_CHECKING, Unpack

from niels_gpt.common.paths import PathLike
from niels_gpt.config.flags import Flags
from niels_gpt.config.settings import Settings
from niels_gpt.runs.run_config import resolve
from niels_gpt.runs.stored_rows import stores_rows
from niels_gpt.runtime.cli import importing_torch

if TYPE_CHECKING:
    from niels_gpt.formats.load import LoadedModel


def load(
    model: PathLike | None = None,
    *,
    device: str = "auto",
    quantize: str | None = None,
    model_code: PathLike | None = None,
) -> "LoadedModel":
    """Load a run (default: the newest), checkpoint, bundle, Transformers folder or hub id, ready to `generate`."""
    if "torch" not in sys.modules:
        with importing_torch():
            importlib.import_module("niels_gpt.formats.load")
        gc.unfreeze()  # or the caller's own garbage would stay for good
    from niels_gpt.formats.load import LoadedModel

    return LoadedModel(model, device, quantize, model_code)


@stores_rows
def load_settings(config: PathLike | None = None, **flags: Unpack[Flags]) -> Settings:
    """The settings that `fit` would use. A plan of `auto` is stored in the run, so that the next call gets the same."""
    run_config = resolve(config, flags)
    if run_config.settings.auto:
        from niels_gpt.autotune.planner import choose_without_data

        choose_without_data(run_config)
        if not run_config.run.stage(run_config.stages[0]).started:
            run_config.run.path.mkdir(parents=True, exist_ok=True)
            run_config.store()
    return run_config.settings
