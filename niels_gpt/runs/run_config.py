"""From flags to checked settings: what the run has stored, then the config, the flags and `--set`."""

import os
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from niels_gpt.common.paths import PathLike, absolute_path, user_path
from niels_gpt.common.storage import json_bytes, write_json
from niels_gpt.config.files import (
    DEMO,
    Values,
    changes_since,
    flattened,
    merged,
    overridden,
    preset_names,
    read_config,
    suited_to_the_chats,
    without_withdrawn,
)
from niels_gpt.config.flags import SOURCE_FLAGS, Flags, apply_data_flags, budget_overrides, check_flags, overrides_of
from niels_gpt.config.settings import BUDGETS, Settings, check_together, validated
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.labels import refuse_another_job
from niels_gpt.data.sources import KINDS, kind_of
from niels_gpt.runs.folder import RUNS, Run
from niels_gpt.runs.lineage import is_stale
from niels_gpt.runtime.errors import UserError, check_format_version, read_json_object

FORMAT_VERSION = 1
KEPT_BY_A_STAGE = ("seed", "init", "enable_thinking", "model", "tokenizer")
SOURCE_LISTS = ("sources", "val_sources")


class AutoRecord(BaseModel, allow_inf_nan=False):
    """What `auto` found and chose for a run."""

    flops: dict[str, Annotated[float, Field(gt=1e3, lt=1e20)]] = {}  # by device and precision
    given: list[str] = []  # the keys that the user has set
    chosen: Values = {}
    reasons: list[str] = []


class ConfigRecord(BaseModel):
    """The config that a run was last given, to tell later what has been edited in it."""

    name: str | None = None
    values: Values = {}


class _Stored(BaseModel):
    settings: Values = {}
    config: ConfigRecord = ConfigRecord()
    given: list[str] = []
    auto: AutoRecord = AutoRecord()


@dataclass
class RunConfig:
    run: Run
    stages: list[StageName]
    restart: bool
    settings: Settings
    overridden: list[str]  # the keys of this command's `--set`
    changed: set[str]  # those, and the keys to which its flags or its config give another value
    given: set[str]  # the keys that the user has named in any command on this run
    config: ConfigRecord
    auto: AutoRecord

    def starts_anew(self, stage: StageName) -> bool:
        """Though it may have started before: by `--restart`, or since further chats are to go on from its model."""
        earlier, folder = stage == "sft" and self.settings.sft.continues, self.run.stage(stage)
        if self.restart or not (earlier and folder.summary.exists()):
            return self.restart
        return read_json_object(folder.resolved_settings)[stage].get("continues") != earlier

    def for_stage(self, stage: StageName) -> "RunConfig":
        """The config as it holds when `stage` has its turn. A stage that has started keeps its seed and its model."""
        values, own = self.settings.model_dump(), self.run.stage(stage).resolved_settings
        if stage != self.stages[0] and own.exists():
            kept = flattened({key: value for key, value in read_config(str(own)).items() if key in KEPT_BY_A_STAGE})
            values = overridden(values, {key: value for key, value in kept.items() if key not in self.changed})
        if stage == "sft" and is_stale(self.run, stage):  # the earlier stages have trained on, so its model is outdated
            values["sft"]["continues"] = None
        return replace(self, settings=validated(values, self.run.path).in_run(self.run.path))

    def store(self) -> None:
        """Later commands on this run start from these settings."""
        stored = _Stored(
            settings=self.settings.model_dump(), config=self.config, given=sorted(self.given), auto=self.auto
        )
        values = {"format_version": FORMAT_VERSION} | stored.model_dump(
            exclude=set() if self.settings.auto else {"auto"}
        )
        if not self.run.settings_file.exists() or read_json_object(self.run.settings_file) != values:
            write_json(self.run.settings_file, values)


def resolve(config: PathLike | None, flags: Flags) -> RunConfig:
    """The settings of a command, as they hold for its first stage."""
    check_flags(flags)
    name, restart, overrides = os.fspath(config or ""), bool(flags.get("restart")), overrides_of(flags)
    run = Run(user_path(flags.get("run_dir") or RUNS / Path(name or DEMO).stem))
    stages = [only] if (only := flags.get("stage")) in STAGES and only else list(STAGES)
    started = [each for each in STAGES if run.stage(each).started]
    if restart:  # the first stage that restarts takes the later ones with it
        started = [each for each in started if list(STAGES).index(each) < list(STAGES).index(stages[0])]
    stored = _stored(run, stages[0])
    before = flattened(stored.settings)
    earlier_init = stored.settings.get("init")
    values, record = _configured(stored, name, stages)
    if restart and (any(map(flags.get, SOURCE_FLAGS)) or any(map(_names_a_source, flattened(overrides)))):
        preset = validated(record.values).model_dump()
        for each in STAGES.keys() - started:
            values[each] |= {key: preset[each][key] for key in SOURCE_LISTS}
        values["sft"]["added"] = values["sft"]["added"] if "sft" in started else []
    earlier_chats = deepcopy(values["sft"]["sources"])
    apply_data_flags(values, flags)
    same_start = earlier_init in (values["init"], values["init"] and absolute_path(values["init"]))
    named_paths = [[*map(absolute_path, source["path"])] for source in values["sft"]["sources"].values()]
    adds = "sft" in stages and (restart or same_start) and _adds_chats(run, values["sft"], earlier_chats, restart)
    if adds:
        started = [each for each in started if each != "sft"]
    probe = validated(overridden(values, overrides))
    stages = [each for each in stages if probe.stage(each).sources or not STAGES[each].optional] or stages
    if probe.init:  # it can stand in for the earlier stages
        stages = [each for each in stages if probe.stage(each).sources or each == stages[-1]]
    own = read_config(name, inherited=False) if name and name not in preset_names() else {}
    named = {*stored.given, *flattened(overrides), *flattened(own)}
    if stages == ["pretrain", "sft"] and "sft" not in started and _chats_are_unasked_for(probe, named):
        stages = ["pretrain"]
    changes = budget_overrides(flags, stages, overrides) | overrides
    given = named | flattened(changes).keys()
    values = _with_absolute_paths(validated(overridden(values, changes)).model_dump())
    values = suited_to_the_chats(values, record.values, given, started)
    for each in stages:
        if not any(values[each][budget] for budget in BUDGETS):
            values[each] |= STAGES[each].budget
    settings = validated(values).in_run(run.path)
    if not settings.auto or started:  # else its choices come first
        check_together(settings, stages)
    if adds and not any(source["path"] in named_paths for source in earlier_chats.values()):
        refuse_another_job(settings, [each for each in settings.sft.added if each not in earlier_chats])
    auto = stored.auto if settings.auto else AutoRecord()
    changed = {key for key, value in flattened(settings.model_dump()).items() if before.get(key) != value}
    set_keys = list(flattened(overrides))
    return RunConfig(run, stages, restart, settings, set_keys, changed | {*set_keys}, given, record, auto)


def _chats_are_unasked_for(settings: Settings, named: set[str]) -> bool:
    """Whether the user brought text of their own, and SFT would download chats that only a preset names."""
    has_own_text = any(source.path for name, source in settings.pretrain.sources.items() if name != "notes")
    downloads = any(KINDS[kind_of(name, one)].on_hub and not one.path for name, one in settings.sft.sources.items())
    return has_own_text and downloads and not any(key.startswith("sft.") for key in named if "sources" in key)


def _adds_chats(run: Run, sft: Values, earlier: Values, restart: bool) -> bool:
    """Further chats join those of a finished SFT stage, and a new stage goes on from its model. This edits `sft`."""
    folder = run.stage("sft")
    finished = folder.summary.exists() and folder.best.exists()
    if not (finished or sft["continues"]):
        return False
    known = [source["path"] for source in earlier.values()]
    new = {name: one for name, one in sft["sources"].items() if [*map(absolute_path, one["path"])] not in known}
    moved = any(name in earlier and not all(map(os.path.exists, earlier[name]["path"])) for name in new)
    if restart or ((new or sft["continues"]) and is_stale(run, "sft")):
        sft["continues"] = None
    elif new and finished and not moved:
        free = (f"chats-{number}" for number in count(2) if f"chats-{number}" not in earlier)
        sft["sources"] = earlier | {next(free) if name in earlier else name: source for name, source in new.items()}
        sft["added"] += [name for name in sft["sources"] if name not in earlier]
        for source in new.values():
            source |= _same_columns(source, earlier)
        names = (f"sft.old-{number}" for number in count(1 + int((sft["continues"] or "-0").rpartition("-")[2])))
        sft["continues"] = next(name for name in names if not (run.path / name).exists())
        return True
    elif sft["continues"] and not new:  # the same command again
        sft["sources"] = earlier
    return False


def _same_columns(source: Values, earlier: Values) -> Values:
    """Those that were named for an earlier table, if this one has them and names none."""
    from niels_gpt.data.readers.prompts import has_columns  # it imports every reader

    if source.get("prompt_columns") or source.get("answer_column") or not all(map(os.path.exists, source["path"])):
        return {}
    named: list[Any] = [{key: one[key] for key in ("prompt_columns", "answer_column")} for one in earlier.values()]
    fitting = (
        one for one in named if any(one.values()) and has_columns(source["path"][0], source.get("encoding"), one)
    )
    return next(fitting, {})


def _names_a_source(key: str) -> bool:
    parts = key.split(".")
    return len(parts) == 4 and parts[1] in SOURCE_LISTS and parts[3] in ("path", "id")


def _stored(run: Run, stage: StageName) -> _Stored:
    """All empty for a new run."""
    files = [file for name in STAGES if (file := run.stage(name).resolved_settings).exists()]
    if run.settings_file.exists():
        try:
            values = read_json_object(run.settings_file)
            check_format_version(values.get("format_version"), FORMAT_VERSION, run.settings_file)
            json_bytes(values)  # it is written again, which NaN cannot be
            stored = _Stored.model_validate(values)
        except ValueError as error:
            problem = error if isinstance(error, UserError) else f"{run.settings_file} is damaged"
            raise UserError(f"{problem}\nWithout that file, the run takes the settings of its last stage.") from None
    else:
        stored = _Stored(settings=read_config(str(files[-1])) if files else {})
    if (own := run.stage(stage).resolved_settings) in files:
        stored.settings |= {key: value for key, value in read_config(str(own)).items() if key in KEPT_BY_A_STAGE}
    if stored.settings:
        stored.settings = validated(stored.settings, run.path).model_dump()
    return stored


def _configured(stored: _Stored, name: str, stages: list[StageName]) -> tuple[Values, ConfigRecord]:
    """The stored values with a config over them, and that config."""
    values, earlier = stored.settings, stored.config
    if values and (not name or (name == earlier.name and name in preset_names())):
        return values, earlier  # the same preset again undoes no flag, even if a newer release has retuned it
    name, from_the_start = name or DEMO, not STAGES[stages[0]].starts_from
    config = ConfigRecord(name=name if name in preset_names() else Path(name).name, values=read_config(name))
    if from_the_start and config.name != earlier.name and not config.values.get("auto"):
        values = without_withdrawn(values, stored.auto.chosen, {})
    concerned = {key: value for key, value in earlier.values.items() if from_the_start or key in (*stages, "export")}
    values = without_withdrawn(values, concerned, config.values)
    changes = changes_since(earlier.values, config.values) if earlier.name == config.name else config.values
    values = merged(values, changes, whole_sources=True)
    for stage in STAGES:  # as with the flags, a budget replaces all three
        if isinstance(changes.get(stage), dict) and changes[stage].keys() & BUDGETS:
            values[stage] = values[stage] | {budget: config.values[stage].get(budget) for budget in BUDGETS}
    return validated(values, name).model_dump(), config


def _with_absolute_paths(values: Values) -> Values:
    """So that a later command finds the same files from any directory."""
    for source in (source for stage in STAGES for key in SOURCE_LISTS for source in values[stage][key].values()):
        source["path"] = list(map(absolute_path, source["path"]))
    if values["data_dir"]:
        values["data_dir"] = absolute_path(values["data_dir"])
    if values["init"] and user_path(values["init"]).exists():
        values["init"] = absolute_path(values["init"])
    return values
