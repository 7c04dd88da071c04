"""The Python API: the one public module.

The functions take their command's flags as keywords, and return what it reports. Progress goes to standard error.
A user's mistake raises `ValueError`. Heavy libraries are imported only when they are needed.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Unpack

from niels_gpt.common.paths import PathLike
from niels_gpt.config.flags import Flags
from niels_gpt.config.settings import Settings
from niels_gpt.evaluate import evaluate as evaluate
from niels_gpt.export import export as export
from niels_gpt.fit import fit as fit
from niels_gpt.predict import predict as predict
from niels_gpt.prepare import prepare as prepare
from niels_gpt.report import report as report
from niels_gpt.runs.run_config import resolve
from niels_gpt.runs.stored_rows import stores_rows

if TYPE_CHECKING:
    from niels_gpt.formats.loaded_model import LoadedModel
    from niels_gpt.training.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The modules, data modules and callbacks are imported on first use, since Lightning takes seconds."""
    if name[:1].isupper() and name in (public := resolve_name("niels_gpt.training.public")).__all__:
        return getattr(public, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load(
    model: PathLike | None = None,
    *,
    device: str = "auto",
    quantize: str | None = None,
    model_code: PathLike | None = None,
) -> "LoadedModel":
    """Load a run (default: the newest), checkpoint, bundle, Transformers folder or hub id, ready to `generate`."""
    from niels_gpt.formats.loaded_model import LoadedModel

    return LoadedModel(model, device, quantize, model_code)


@stores_rows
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
