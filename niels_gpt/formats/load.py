"""Opens a model by whatever names it, and holds it in memory for `api.load`, `generate` and `chat`."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from niels_gpt.common.console import log
from niels_gpt.common.paths import PathLike, absolute_path, user_path
from niels_gpt.config.flags import read_model_code
from niels_gpt.formats.bundle import import_bundle, import_petitgpt
from niels_gpt.formats.hf.adapter import Adapter
from niels_gpt.formats.hf.reader import import_transformers
from niels_gpt.formats.model_card import has_learned_to_answer, with_reproductions
from niels_gpt.formats.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MODEL_KINDS, ModelFolder, find_folder
from niels_gpt.other_families import TransformersModel
from niels_gpt.runs.checkpoint import SavedModel, read_checkpoint, saved_model
from niels_gpt.runs.folder import Run, checkpoint_of
from niels_gpt.runs.lineage import export_blocker
from niels_gpt.runs.probe import SHORT, gives, take_probe
from niels_gpt.runs.provenance import TASK_FILE, checked_provenance, weights_sha256
from niels_gpt.runtime.decoder import decoder_for
from niels_gpt.runtime.devices import device_of
from niels_gpt.runtime.errors import UserError, library_reading, read_json_object
from niels_gpt.runtime.generation import Result, Stream, results
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.model_code import ModelCode
from niels_gpt.runtime.quantization import is_customised, quantization_of, quantize_model
from niels_gpt.runtime.request import Request, RequestBuilder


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
        checkpoint = read_checkpoint(path)
        saved = saved_model(checkpoint, path, code)
        if chosen and (problem := export_blocker(Run(path.parent.parent), path, checkpoint)):
            if strict:
                raise UserError(f"{problem}\nTo use this checkpoint as it is, give --model {path}")
            log(problem)
        return replace(saved, stages=with_reproductions(saved.stages, checkpoint)) if for_export else saved
    folder = find_folder(name)
    origin = folder.hub_id or path
    with library_reading(f"{origin} is damaged. Copy or download it again"):
        return _open_folder(folder, origin, enable_thinking, code).checked(origin)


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
    file = folder.path / TASK_FILE
    task = read_json_object(file) if file.exists() else {}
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
        elif (folder.path / base_name).is_dir():
            base = ModelFolder(folder.path / base_name)
        else:
            base = find_folder(base_name)
        values = read_json_object(base.path / "config.json")
    except UserError as error:
        raise UserError(f"{name} needs the model that base_model_name_or_path names in its config: {error}") from None
    saved = import_transformers(base, values, adapter, thinking)
    own: Any = {key: value for key, value in folder.credit().items() if value}
    return replace(saved, base=saved.base | own)


def open_for_command(
    model: "PathLike | LoadedModel | None",
    model_code: PathLike | None,
    export_format: str | None = None,
    strict: bool = True,
) -> tuple[SavedModel, str]:
    """Open a command's `model` as it was trained, and return it with its name. A loaded one is copied."""
    code = read_model_code(model_code)
    if isinstance(model, LoadedModel):
        saved, name = model._for_command(export_format)
    else:
        name = os.fspath(model or Run.newest().path)
        saved = open_model(name, code, strict=strict, for_export=bool(export_format))
    saved.refuse_unneeded(code, name)
    return saved, name


class LoadedModel:
    """A model that is ready to answer. `model` is its `nn.Module`, and `tokenizer` a `tokenizers.Tokenizer`.

    The methods take a bundle's options: cap (or max_new_tokens), profile, temperature, top_k, top_p, min_p,
    repetition_penalty, seed, stop, choices, schema and tools. Decoding is greedy unless they say otherwise. With
    `details`, `confidence` or `logprobs` set to True, an answer is the bundle's whole dict instead of its text.
    """

    def __init__(
        self,
        name: PathLike | None = None,
        device: str = "auto",
        quantize: str | None = None,
        model_code: PathLike | None = None,
        profile: str | None = None,
    ) -> None:
        """Open the model. A GPU must first pass a self-check in `profile`."""
        saved, name = open_for_command(name, model_code, strict=False)
        self._saved = saved
        self.name = absolute_path(name) if user_path(name).exists() else name  # a notebook may change its folder
        self._file = checkpoint_of(Path(self.name)) or Path(self.name)
        self._file_version = _version(self._file)
        self.tokenizer, self.knows_chats = saved.tokenizer.runtime, has_learned_to_answer(saved)
        place = device_of(device, quantize, profile, sum(weight.numel() for weight in saved.model.parameters()))
        self.model = quantize_model(saved.model, quantize).to(place)
        self.model.task = saved.task

    def __repr__(self) -> str:
        return f"<LoadedModel {self.name!r} on {self.model.device}>"

    def generate(self, prompt: Any, **options: Any) -> Any:
        """Answer a string or a list of messages. A list of either gives a list of answers.

        A model that knows no chats continues a string instead.
        """
        return self._answer(prompt, not self.knows_chats, **options)

    def complete(self, text: Any, **options: Any) -> Any:
        """Continue a text, or each of a list, and return what follows it."""
        if self._saved.tokenizer.chat_format.labels:
            log("This model gives only labels, so it cannot continue a text. Use `generate`.")
        return self._answer(text, True, **options)

    def stream(self, prompt: Any, *, complete: bool = False, profile: str | None = None, **options: Any) -> Stream:
        """Yield the text of `generate`, or of `complete`, as it comes. Then the stream's `result` is the whole dict."""
        request = _Requests(self, complete or not self.knows_chats, **options).of(prompt)
        return Stream(decoder_for(self.model, profile), self.tokenizer, request)

    def _answer(
        self, prompts: Any, continues: bool, profile: str | None = None, details: bool = False, **options: Any
    ) -> Any:
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts  # a column of a DataFrame
        is_batch = isinstance(prompts, list | tuple) and not any(isinstance(each, Mapping) for each in prompts)
        builder = _Requests(self, continues, **options)
        requests = builder.batch(prompts, builder.of) if is_batch else [builder.of(prompts)]
        found: list[Result] = list(results(decoder_for(self.model, profile), self.tokenizer, requests))
        if details or builder.confidence or builder.logprobs:
            return found if is_batch else found[0]
        if not builder.has_own_cap and any(each["stop_reason"] == "max_new_tokens" for each in found):
            log(f"An answer was cut off, at the default of at most {builder.cap} tokens. `cap=` sets another limit.")
        texts = [each["output_text_for_scoring"] for each in found]
        return texts if is_batch else texts[0]

    def _for_command(self, export_format: str | None) -> tuple[SavedModel, str]:
        """Return a copy of the model as it is now, which a command may move or round, and its name."""
        # A run that has trained since then holds other data, so it no longer tells what this model has seen.
        name = self.name if _version(self._file) == self._file_version else f"The earlier model of {self.name}"
        if export_format:
            return self._for_export(export_format), name
        return replace(self._saved, model=copy.deepcopy(self.model).eval()), name

    def _for_export(self, format: str) -> SavedModel:
        """Return the model that the present weights and the config describe, if that computes what this one does."""
        if quantization_of(self.model):
            raise UserError("A quantized model cannot be exported. Load it without quantize.")
        saved, config = self._saved, self.model.config
        weights = {name: weight.cpu() for name, weight in self.model.state_dict().items()}
        if config.transformers:
            model: GPT = TransformersModel.from_checkpoint(config, weights, [], "The loaded model")[0]
        else:
            model = GPT.from_weights(config, weights, "The loaded model", code=saved.code)
        probe = take_probe(self.model, saved.probe.length if saved.probe else min(SHORT, config.max_seq_len))
        if _layers(model) != _layers(self.model) or not gives(model, probe):
            raise UserError(
                "The loaded model has a hook or a layer that its weights do not describe, so an export would be "
                "another model. Undo that change, or train with it in a file that model_code names."
            )
        with suppress(UserError):  # its files may be gone
            stored = open_model(self.name, saved.code, for_export=True)
            if (stored.model.config, weights_sha256(stored.model)) == (config, weights_sha256(model)):
                return stored
        if format == "peft":
            raise UserError(f"The adapters in {self.name} no longer give the loaded model. Use format='transformers'.")
        log(f"The weights are no longer those of {self.name}, so the model card leaves out its validation loss.")
        stages: Any = [
            stage | {"figures": {"steps": stage["figures"]["steps"], "tokens": stage["figures"]["tokens"]}}
            for stage in saved.stages
        ]
        return replace(saved, model=model, stages=stages, probe=probe).checked("The loaded model")


def _version(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.is_file() else None


def _layers(model: GPT) -> list[tuple[type, bool]]:
    return [(type(layer), is_customised(layer)) for layer in model.modules()]


class _Requests(RequestBuilder):
    """A bundle's requests, with fewer refusals: a prompt may be a string, and only the context limits the cap."""

    def __init__(
        self, loaded: LoadedModel, continues: bool, cap: Any = None, open_ended: bool = False, **options: Any
    ) -> None:
        """If `open_ended`, an answer may fill the context, unless it loops."""
        config = loaded.model.config
        context = config.max_seq_len
        cap = context if open_ended else options.pop("max_new_tokens", cap)
        super().__init__(replace(config, max_new_tokens=context), loaded.tokenizer, cap, **options)
        self.continues, self.open_ended, self.has_own_cap = continues, open_ended, cap is not None

    def of(self, prompt: Any) -> Request:
        if isinstance(prompt, str) and not self.continues:
            prompt = [{"role": "user", "content": prompt}]
        return replace((self.completion if isinstance(prompt, str) else self.chat)(prompt), open_ended=self.open_ended)

    def cap_after(self, prompt: list[int]) -> int:
        if (room := self.config.max_seq_len - len(prompt)) < 1:
            raise UserError(f"The prompt's {len(prompt):,} tokens fill the context of {self.config.max_seq_len:,}.")
        return min(self.cap, room)
