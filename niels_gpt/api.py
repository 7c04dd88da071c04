"""The Python API: the one public module.

The functions take their command's flags as keywords, and return what it reports. Progress goes to standard error.
A user's mistake raises `ValueError`. Heavy libraries are imported only when they are needed.
"""

# An editor offers every name in this file, so whatever is not public begins with an underscore.
import typing as _typing

from niels_gpt.evaluate import evaluate as evaluate
from niels_gpt.export import export as export
from niels_gpt.fit import fit as fit
from niels_gpt.load import load as load
from niels_gpt.load import load_settings as load_settings
from niels_gpt.predict import predict as predict
from niels_gpt.prepare import prepare as prepare
from niels_gpt.report import report as report

if _typing.TYPE_CHECKING:
    from niels_gpt.training.public import *  # noqa: F403


def _classes() -> dict[str, type]:
    """The modules, data modules and callbacks are imported on first use, since Lightning takes seconds."""
    from niels_gpt.training import public

    return {name: getattr(public, name) for name in public.__all__}


def __dir__() -> list[str]:
    return [*(name for name in globals() if not name.startswith("_")), *_classes()]


def __getattr__(name: str) -> _typing.Any:
    if name == "__all__":  # for `help(api)` and `import *`
        return __dir__()
    if name[:1].isupper() and name in _classes():
        return _classes()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
