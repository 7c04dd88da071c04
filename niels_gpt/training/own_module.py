"""A user's subclass of a stage's module: which stage it trains, and whether it is the one that began that stage."""

import hashlib
import inspect
from collections.abc import Sequence
from types import CodeType
from typing import Any

from lightning.pytorch import LightningModule

from niels_gpt.common.console import log
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.runs.folder import StageFolder
from niels_gpt.runtime.errors import UserError, read_json_object


def classes_by_stage(given: Any, stages: list[str]) -> dict[str, Any]:
    """Return the classes of `fit(module=...)`, each under the stage whose module it derives from."""
    classes: dict[str, Any] = {}
    if given is None:
        return classes
    for each in given if isinstance(given, Sequence) else [given]:
        if not (isinstance(each, type) and issubclass(each, LightningModule) and (stage := getattr(each, "stage", ""))):
            raise UserError(
                "module= takes a subclass of a module such as api.SFTModule. Give the class, not an instance."
            )
        if stage not in stages:
            raise UserError(
                f"{each.__name__} trains the stage {stage}, and this call trains {' and '.join(stages)}. "
                f'Give stage="{stage}", or derive it from the module of the stage that you mean.'
            )
        if stage in classes:
            raise UserError(f"{classes[stage].__name__} and {each.__name__} both train the stage {stage}. Give one.")
        classes[stage] = each
    return classes


def is_users(cls: type | None) -> bool:
    return cls is not None and not cls.__module__.startswith("niels_gpt.")


def identity(cls: type | None) -> dict[str, str]:
    """Return what a stage's record says of a user's class: its name, and a hash of its methods and constants."""
    if not (cls and is_users(cls)):
        return {}
    ours = next(each for each in cls.__mro__ if not is_users(each))
    members = [member for each in cls.__mro__ if each not in ours.__mro__ for member in vars(each).items()]
    # Python's own entries, such as `__doc__` and `__module__`, say nothing of what the class does.
    members = [(name, value) for name, value in members if not name.startswith("__") or inspect.isfunction(value)]
    code = sorted(repr((name, found)) for name, value in members if (found := code_of(value)) is not None)
    return {"module": cls.__name__, "module_sha256": hashlib.sha256(repr(code).encode()).hexdigest()}


def code_of(value: Any) -> Any:
    """Return bytecode and constants. A class from a notebook has no source in another process."""
    if isinstance(value, property | staticmethod | classmethod):
        return code_of(value.fget if isinstance(value, property) else value.__func__)
    if inspect.isfunction(value):
        value = inspect.unwrap(value)
        return code_of((value.__code__, value.__defaults__))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, code_of(value.co_consts)
    if isinstance(value, tuple):
        return [code_of(each) for each in value]
    return value if isinstance(value, int | float | str) else None


def check_same_module(cls: type | None, folder: StageFolder, checkpoint: dict[str, Any] | None) -> None:
    """Refuse another class than the one that began the stage. An edit may mend a crash, so that is only told."""
    if checkpoint:
        record = checkpoint["settings"][RECORD_KEY]
    elif folder.has_checkpoint and folder.resolved_settings.exists():
        record = read_json_object(folder.resolved_settings).get(RECORD_KEY, {})
    else:
        return
    then, now = record.get("module"), identity(cls)
    anew = f'start it anew with stage="{folder.stage}" and restart=True, or use another run_dir'
    if then != now.get("module"):
        raise UserError(
            f"The {folder.stage} stage began with {then or 'the stock module'}, "
            f"not with {now.get('module', 'the stock module')}. "
            f"To go on, {f'call api.fit with module={then}' if then else 'leave out module='}. Otherwise {anew}."
        )
    if record.get("module_sha256") != now.get("module_sha256"):
        log(f"WARNING: {then} has changed since it trained this stage. To train with the new code alone, {anew}.")
