"""From a command line to checked settings: what the run has stored, then the config, the flags and `--set`."""

import argparse
import copy
import os
import re
import reprlib
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from niels_gpt.run import RUNS, Run
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, check_format_version, read_json_object
from niels_gpt.settings import STAGES, Settings, SourceSettings, StageName
from niels_gpt.settings_files import RECORD_KEY, Values, changes_since, merged, parse_yaml, preset_names, read_config
from niels_gpt.storage import write_json

FORMAT_VERSION = 1
DEFAULT_CONFIG = "quickstart"
DEFAULT_BUDGETS: Values = {"pretrain": {"steps": 1000}, "sft": {"epochs": 3.0}}
NOTES_WEIGHT = 0.1
SFT_SHARE_OF_TIME, SFT_EPOCHS_WITHIN_TIME = 0.1, 3.0
TEXT_KEYS = ("path", "id", "config", "split", "revision", "column", "credit", "init", "data_dir")


@dataclass
class Request:
    run: Run
    stages: list[StageName]
    settings: Settings
    overridden: list[str]  # the keys of `--set`
    config: Values  # {"name": ..., "values": ...}, to tell later what has been edited in it

    def store(self) -> None:
        """Later commands on this run start from these settings."""
        stored = {"format_version": FORMAT_VERSION, "config": self.config, "settings": self.settings.model_dump()}
        if not self.run.settings_file.exists() or read_json_object(self.run.settings_file) != stored:
            write_json(self.run.settings_file, stored)


def resolve(args: argparse.Namespace) -> Request:
    run = Run(args.run_dir.expanduser() if args.run_dir else RUNS / Path(args.config or DEFAULT_CONFIG).stem)
    values, config = _stored_and_configured(run, args.config)
    _apply_data_flags(values, args)
    stages = list(STAGES) if args.stage == "all" else [args.stage]
    overrides = dict(map(_parse_override, args.set))
    probe = _validated(_overridden(values, overrides))
    if args.stage == "all" and probe.init and not probe.pretrain.sources:
        stages.remove("pretrain")
    _apply_budget_flags(values, args, stages)
    values = _with_absolute_paths(_validated(_overridden(values, overrides)).model_dump())
    for stage in stages:
        if not any(values[stage][budget] for budget in ("steps", "time", "epochs")):
            values[stage] |= DEFAULT_BUDGETS[stage]
    settings = _validated(values)
    _check_together(settings, stages)
    return Request(run, stages, settings, list(overrides), config)


def model_config(settings: Settings) -> ModelConfig:
    """The shape of a model that starts from nothing."""
    return ModelConfig.from_dict(settings.model.model_dump() | {"vocab_size": settings.tokenizer.vocab_size}, "model")


def _stored_and_configured(run: Run, name: str | None) -> tuple[Values, Values]:
    values, earlier = _stored(run)
    if name is None and values:
        return _validated(values).model_dump(), earlier
    name = name or DEFAULT_CONFIG
    is_preset = name in preset_names()
    config: Values = {"name": name if is_preset else Path(name).name, "values": read_config(name)}
    changes = config["values"]
    if earlier.get("name") == config["name"]:
        # Naming the same config again must not undo the flags that came with it, nor bring in a newer preset.
        config = earlier if is_preset else config
        changes = changes_since(earlier["values"], config["values"])
    return _validated(merged(values, changes, whole_sources=True), name).model_dump(), config


def _stored(run: Run) -> tuple[Values, Values]:
    if run.settings_file.exists():
        stored = read_json_object(run.settings_file)
        check_format_version(stored.get("format_version"), FORMAT_VERSION, run.settings_file)
        settings, config = stored.get("settings"), stored.get("config")
        if not (isinstance(settings, dict) and isinstance(config, dict) and isinstance(config.get("values", {}), dict)):
            raise UserError(f"{run.settings_file} is damaged. Delete it to use the settings of the last stage.")
        return _validated(settings, run.settings_file).model_dump(), config
    for stage in reversed(STAGES):
        if (path := run.stage(stage).resolved_settings).exists():
            return {key: value for key, value in read_json_object(path).items() if key != RECORD_KEY}, {}
    return {}, {}


def _apply_data_flags(values: Values, args: argparse.Namespace) -> None:
    pretrain = values["pretrain"]
    if args.text:
        notes = {name: source for name, source in pretrain["sources"].items() if name == "notes" and source["path"]}
        pretrain["sources"] = _as_sources(args.text, "") | notes
    if args.val_text:
        pretrain["val_sources"] = _as_sources(args.val_text, "val-")
    if args.chat:
        values["sft"]["sources"] = _as_sources(args.chat, "")
    if args.notes:
        notes = pretrain["sources"].get("notes") or {"weight": NOTES_WEIGHT}
        pretrain["sources"]["notes"] = notes | {"path": args.notes}
    values |= {key: value for key in ("init", "data_dir") if (value := getattr(args, key)) is not None}


def _as_sources(paths: list[str], prefix: str) -> Values:
    """A source for each path. Its name is for people only."""
    sources: Values = {}
    for path in dict.fromkeys(paths):
        stem = Path(path).absolute().name.lstrip(".").partition(".")[0]
        name = base = prefix + (re.sub(r"[^\w-]+", "_", stem)[:40] or "files")
        while name in sources or name == "notes":  # that name belongs to --notes
            name = f"{base}-{len(sources) + 1}" if name == base else f"{name}_"
        sources[name] = {"kind": "files", "path": [path]}
    return sources


def _apply_budget_flags(values: Values, args: argparse.Namespace, stages: list[StageName]) -> None:
    if args.steps is None and args.time is None:
        return
    for stage in stages:
        values[stage] |= {"steps": args.steps, "time": args.time, "epochs": None}
    if args.time is not None and len(stages) == 2:
        total = _validated(values, "--time").pretrain.time or 0
        values["pretrain"]["time"] = total * (1 - SFT_SHARE_OF_TIME)
        values["sft"] |= {"time": total * SFT_SHARE_OF_TIME, "epochs": SFT_EPOCHS_WITHIN_TIME}


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise UserError(f"--set {text} is not of the form KEY=VALUE, such as model.n_layers=4")
    if key.rpartition(".")[2] in TEXT_KEYS and value not in ("null", "") and not value.startswith("["):
        return key, value
    return key, parse_yaml(value, f"The value of --set {key}")


def _overridden(values: Values, overrides: Values) -> Values:
    values = copy.deepcopy(values)
    for key, value in overrides.items():
        *sections, last = key.split(".")
        target = values
        for section in sections:
            if not isinstance(target.get(section), dict):
                target[section] = {}
            target = target[section]
        target[last] = value
    return values


def _with_absolute_paths(values: Values) -> Values:
    """So that a later command finds the same files from any directory."""

    def absolute(path: str) -> str:
        return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 - links stay as they were given

    for stage in STAGES:
        for source in (*values[stage]["sources"].values(), *values[stage]["val_sources"].values()):
            source["path"] = [absolute(path) for path in source["path"]]
    if values["data_dir"]:
        values["data_dir"] = absolute(values["data_dir"])
    if values["init"] and Path(values["init"]).expanduser().exists():
        values["init"] = absolute(values["init"])
    return values


def _validated(values: Values, origin: object = None) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as invalid:
        complaints = "\n".join(map(_complaint, invalid.errors()[:10]))
        raise UserError(f"{origin}: {complaints}" if origin else complaints) from None


def _complaint(error: Any) -> str:
    place = [str(part) for part in error["loc"]]
    key = ".".join(place)
    if error["type"] == "extra_forbidden":
        given = error["input"]
        while isinstance(given, dict) and len(given) == 1:  # `--set modle.d_ff=8` is nearest to `model.d_ff`
            ((name, given),) = given.items()
            key += f".{name}"
        return f"Unknown setting {key}. Did you mean {_nearest_key(key)}?"
    if error["type"] == "string_pattern_mismatch":
        return f"{'.'.join(place[:2])}: a source's name takes up to 64 letters, digits, - and _, not {error['input']!r}"
    problem = error["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    return f"{key}: {problem} (got {reprlib.repr(error['input'])})" if key else problem


def _nearest_key(key: str) -> str:
    keys = []
    for name, value in Settings().model_dump().items():
        keys += [name, *(f"{name}.{inner}" for inner in value)] if isinstance(value, dict) else [name]
    if in_source := re.match(r"(?:pretrain|sft)\.(?:val_)?sources\.[^.]+\.", key):
        keys = [in_source[0] + name for name in SourceSettings.model_fields]
    same_ending = [valid for valid in keys if valid.rpartition(".")[2] == key.rpartition(".")[2]]
    return get_close_matches(key, same_ending or keys, n=1, cutoff=0)[0]


def _check_together(settings: Settings, stages: list[StageName]) -> None:
    """Refuse values that are each possible but do not go together."""
    if not settings.init:
        model_config(settings)
        if settings.model.vocab_size not in (None, settings.tokenizer.vocab_size):
            raise UserError("model.vocab_size follows the tokenizer. Set tokenizer.vocab_size instead.")
        if settings.pretrain.lora_rank:
            raise UserError("pretrain.lora_rank needs trained weights to adapt. Give --init, or leave it out.")
    for name in stages:
        stage = settings.stage(name)
        if not settings.init:
            sequence_length(settings, name)
        if twice := stage.sources.keys() & stage.val_sources.keys():
            raise UserError(f"{min(twice)} names a source in both {name}.sources and {name}.val_sources. Rename one.")


def sequence_length(settings: Settings, stage: StageName) -> int:
    context, wanted = settings.model.max_seq_len, settings.stage(stage).seq_len
    if wanted and wanted > context:
        raise UserError(f"{stage}.seq_len ({wanted}) exceeds the model's context, model.max_seq_len ({context})")
    return wanted or min(context, 2048)
