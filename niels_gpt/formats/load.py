"""Opens a model by whatever names it: a run, a checkpoint, a folder or a hub id."""

from dataclasses import replace
from typing import Any

from niels_gpt.common.console import log
from niels_gpt.common.paths import PathLike, user_path
from niels_gpt.config.flags import read_model_code
from niels_gpt.formats.bundle import import_bundle, import_petitgpt
from niels_gpt.formats.hf.reader import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, import_transformers
from niels_gpt.formats.model_folder import MODEL_KINDS, ModelFolder, find_folder
from niels_gpt.formats.reproduction import with_reproductions
from niels_gpt.runs.checkpoint import SavedModel, read_checkpoint, saved_model
from niels_gpt.runs.folder import Run, checkpoint_of
from niels_gpt.runs.lineage import export_blocker
from niels_gpt.runs.provenance import TASK_FILE, checked_provenance
from niels_gpt.runtime.errors import UserError, library_reading, read_json_object
from niels_gpt.runtime.model_code import ModelCode


def open_model(
    name: str,
    code: ModelCode | None = None,
    *,
    strict: bool = False,
    for_export: bool = False,
    enable_thinking: bool | None = None,
) -> SavedModel:
    """Open the folder of a run or a stage, a checkpoint, a bundle, a Transformers or PEFT folder or a hub id.

    `code` is applied if the model was trained with changes.
    `strict` refuses a run whose result is stale, unfinished or worse than its start, which is otherwise only logged.
    `for_export` adds to the stages of a checkpoint how to train them again, for the model card.
    `enable_thinking` goes to a chat template.
    """
    path = user_path(name)
    if chosen := checkpoint_of(path):
        path = chosen
        log(f"Using {path}")
    if path.is_file():
        if path.suffix in (".safetensors", ".json", ".gguf"):
            raise UserError(f"{name} is a {path.suffix} file. Give {MODEL_KINDS}.")
        _note_fixed_format(enable_thinking, name)
        saved = saved_model(checkpoint := read_checkpoint(path), path, code)
        if chosen and (problem := export_blocker(Run(path.parent.parent), path, checkpoint)):
            if strict:
                raise UserError(f"{problem}\nTo use this checkpoint as it is, give --model {path}")
            log(problem)
        return replace(saved, stages=with_reproductions(saved.stages, checkpoint)) if for_export else saved
    folder = find_folder(name)
    origin = folder.hub_id or path
    with library_reading(f"{origin} is damaged. Copy or download it again"):
        return _open_folder(folder, origin, enable_thinking, code).checked(origin)


def open_as_trained(name: str, model_code: PathLike | None, **options: Any) -> SavedModel:
    """Open a model for a command that must not change it. The options are those of `open_model`."""
    saved = open_model(name, code := read_model_code(model_code), **options)
    saved.refuse_unneeded(code, name)
    return saved


def _note_fixed_format(thinking: bool | None, name: object) -> None:
    if thinking is not None:
        log(f"enable_thinking has no effect: {name} keeps the chat format that it was saved with.")


def _open_folder(folder: ModelFolder, name: object, thinking: bool | None, code: ModelCode | None) -> SavedModel:
    if (folder.path / ADAPTER_CONFIG).is_file():
        return _with_task(_open_adapter(folder, name, thinking), folder)
    if not (folder.path / "config.json").is_file():
        raise UserError(f"{name} has no config.json. Give {MODEL_KINDS}.")
    values = read_json_object(folder.path / "config.json")
    if "format_version" not in values and ("model_type" in values or "d_model" not in values):
        return _with_task(import_transformers(folder, values, None, thinking), folder)
    _note_fixed_format(thinking, name)
    return import_bundle(folder, code) if "format_version" in values else import_petitgpt(folder, values)


def _with_task(saved: SavedModel, folder: ModelFolder) -> SavedModel:
    """Add the columns and labels that an export of ours keeps in a file beside the Transformers model."""
    task = read_json_object(file) if (file := folder.path / TASK_FILE).exists() else {}
    if labels := task.pop("label_ids", None):
        saved.tokenizer = saved.tokenizer.with_format(labels=labels)
    return replace(saved, task=checked_provenance({**saved.provenance, "task": task}, file)["task"])


def _open_adapter(folder: ModelFolder, name: object, thinking: bool | None) -> SavedModel:
    """Open a PEFT adapter. As in Transformers, its base is the model in the same folder, if there is one."""
    adapter = Adapter(folder.path)
    base_name = adapter.values.get("base_model_name_or_path") or "base"
    folder.fetch([ADAPTER_WEIGHTS, "base/*"])
    try:
        if (folder.path / "config.json").is_file():
            base = folder
        else:
            base = ModelFolder(inside) if (inside := folder.path / base_name).is_dir() else find_folder(base_name)
        values = read_json_object(base.path / "config.json")
    except UserError as error:
        raise UserError(f"{name} needs the model that base_model_name_or_path names in its config: {error}") from None
    saved = import_transformers(base, values, adapter, thinking)
    own: Any = {key: value for key, value in folder.credit().items() if value}
    return replace(saved, base=saved.base | own)
