"""From flags to checked settings: what the run has stored, then the config, the flags and `--set`."""

import os
import re
from collections.abc import Set
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from niels_gpt.common.paths import PathLike, absolute_path, user_path
from niels_gpt.common.storage import write_json
from niels_gpt.config.files import (
    DEMO,
    Config,
    Values,
    flattened,
    load_config,
    overridden,
    preset_names,
    read_config,
    without_withdrawn,
)
from niels_gpt.config.flags import (
    SOURCE_FLAGS,
    Flags,
    apply_data_flags,
    budget_overrides,
    check_flags,
    overrides_of,
    read_model_code,
)
from niels_gpt.config.rewards import read_rewards
from niels_gpt.config.settings import BUDGETS, SOURCE_LISTS, Settings, check_together, trains_on_primer_alone, validated
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.labels import refuse_another_job
from niels_gpt.data.sources import KINDS, kind_of
from niels_gpt.runs.corrections import corrected_columns
from niels_gpt.runs.folder import RUNS, Run
from niels_gpt.runs.lineage import is_stale
from niels_gpt.runs.migrations import RUN_FILE_VERSION
from niels_gpt.runs.records import AutoRecord, RunFile
from niels_gpt.runtime.errors import UserError, read_json_object

KEPT_BY_A_STAGE = ("seed", "init", "enable_thinking", "model", "tokenizer")


@dataclass
class RunConfig:
    """What one command is to do: its run, its stages and its checked settings. `auto` adds its choices to them."""

    run: Run
    stages: list[StageName]
    restart: bool
    settings: Settings
    overridden: list[str]  # the keys of this command's `--set`
    changed: set[str]  # those, and the keys to which its flags or its config give another value
    given: set[str]  # the keys that the user has named in any command on this run
    config: Config
    auto: AutoRecord

    def adds_chats(self, stage: StageName) -> bool:
        """Tell whether the stage is a finished SFT, from whose model a new one is to go on with further chats."""
        earlier, folder = stage == "sft" and self.settings.sft.continues, self.run.stage(stage)
        if self.restart or not (earlier and folder.summary.exists()):
            return False
        return read_json_object(folder.resolved_settings)[stage].get("continues") != earlier

    def starts_anew(self, stage: StageName) -> bool:
        """Tell whether the stage begins at step 0 though it may have started before."""
        return self.restart or self.adds_chats(stage)

    def move_on_to(self, stage: StageName) -> None:
        """Make the settings those that hold when `stage` has its turn. A started stage keeps its seed and its model."""
        values = self.settings.model_dump()
        if stage != self.stages[0]:
            kept = flattened(_kept_by(self.run, stage))
            values = overridden(values, {key: value for key, value in kept.items() if key not in self.changed})
        if stage == "sft" and is_stale(self.run, stage):  # the earlier stages have trained on, so its model is outdated
            values["sft"]["continues"] = None
        self.settings = self.settings.with_values(values, self.run.path)

    def store(self) -> None:
        """Write `run.json`, so that later commands on this run start from these settings."""
        settings, unused = self.settings.model_dump(), set() if self.settings.auto else {"auto"}
        stored = RunFile(settings=settings, config=self.config, given=sorted(self.given), auto=self.auto)
        values = {"format_version": RUN_FILE_VERSION} | stored.model_dump(exclude=unused)
        if not self.run.settings_file.exists() or read_json_object(self.run.settings_file) != values:
            write_json(self.run.settings_file, values)


def run_of(config_name: PathLike | None, run_dir: PathLike | None) -> Run:
    return Run(user_path(run_dir or RUNS / Path(config_name or DEMO).stem))


def resolve(config_name: PathLike | None, flags: Flags) -> RunConfig:
    """Return the settings of a command, as they hold for its first stage."""
    check_flags(flags)
    name, restart, overrides = os.fspath(config_name or ""), bool(flags.get("restart")), overrides_of(flags)
    run = run_of(name, flags.get("run_dir"))
    stages = [each for each in STAGES if each == flags.get("stage")] or list(STAGES)
    not_restarted = list(STAGES)[: list(STAGES).index(stages[0])] if restart else list(STAGES)
    started = {each for each in not_restarted if run.stage(each).started}

    # First come the run's stored settings, and then the config.
    stored = _read_stored(run, stages[0])
    config = _choose_config(stored, name)
    values = _with_config(stored, config, stages)

    # Then come the flags that name data. The data decides which stages run.
    if restart and _names_sources(flags, overrides):
        _reset_sources(values, config, STAGES.keys() - started)
    earlier_chats = deepcopy(values["sft"]["sources"])
    stored_chats = earlier_chats | values["sft"]["val_sources"]
    apply_data_flags(values, flags)
    if "grpo" not in started:
        _prompt_as_in_sft(values)
    for source in (values["sft"]["sources"] | values["sft"]["val_sources"]).values():
        if "sft" in stages and not _is_among(source, stored_chats):
            source |= corrected_columns(source, run, values["init"])
    repeats_a_file = any(_is_among(source, earlier_chats) for source in values["sft"]["sources"].values())
    same_init = stored.settings.get("init") in (values["init"], values["init"] and absolute_path(values["init"]))
    adds_chats = "sft" in stages and (restart or same_init) and _add_chats(run, values["sft"], earlier_chats, restart)
    if adds_chats:
        started.discard("sft")
    given = {*stored.given, *config.own_keys, *flattened(overrides)}
    stages = _stages_to_run(validated(overridden(values, overrides)), stages, given, started)

    # Then come the budget, which those stages share, and `--set`.
    changes = budget_overrides(flags, stages, overrides) | overrides
    given |= flattened(changes).keys()
    values = _with_absolute_paths(validated(overridden(values, changes)).model_dump())

    # What nobody has named takes the demo's value, or its default.
    values = _with_demo_settings(values, config, stored.config, given, started)
    for each in stages:
        if not any(values[each][budget] for budget in BUDGETS):
            values[each] |= STAGES[each].budget

    settings = validated(values).in_run(run.path, read_model_code(flags.get("model_code")))
    settings = settings.with_rewards(read_rewards(flags.get("reward")))
    if not settings.auto or started:  # else its choices come first
        check_together(settings, stages)
    if adds_chats and not repeats_a_file:
        refuse_another_job(settings, [each for each in settings.sft.added if each not in earlier_chats])
    before, set_keys = flattened(stored.settings), list(flattened(overrides))
    changed = {key for key, value in flattened(settings.model_dump()).items() if before.get(key) != value}
    auto = stored.auto if settings.auto else AutoRecord()
    auto.given = sorted({*auto.given, *set_keys})  # A later plan keeps what is set on a resume too.
    return RunConfig(run, stages, restart, settings, set_keys, changed | {*set_keys}, given, config, auto)


def _read_stored(run: Run, stage: StageName) -> RunFile:
    """Return what the run has stored, as it holds for `stage`. That of a new run is empty."""
    if run.settings_file.exists():
        try:
            stored = run.read_settings_file()
        except UserError as error:
            raise UserError(f"{error}\nWithout that file, the run takes the settings of its last stage.") from None
    else:
        files = [file for name in STAGES if (file := run.stage(name).resolved_settings).exists()]
        stored = RunFile(settings=read_config(str(files[-1])) if files else {})
    if values := stored.settings | _kept_by(run, stage):
        stored.settings = validated(values, run.path).model_dump()
        own_rows = {file.name: str(file) for file in run.rows.glob("rows-*.json")}
        for source in _sources_in(stored.settings):  # Stored rows go along when a run is moved or copied.
            source["path"] = [own_rows.get(Path(path).name, path) for path in source["path"]]
    return stored


def _kept_by(run: Run, stage: StageName) -> Values:
    """Return the general settings that the stage began with, which a later stage may have changed since."""
    file = run.stage(stage).resolved_settings
    values = read_config(str(file)) if file.exists() else {}
    return {key: value for key, value in values.items() if key in KEPT_BY_A_STAGE}


def _choose_config(stored: RunFile, name: str) -> Config:
    """Return the command's config. A run keeps its copy of a preset, even if a newer release has retuned that."""
    if stored.settings and (not name or (name == stored.config.name and name in preset_names())):
        return stored.config
    return load_config(name or DEMO)


def _with_config(stored: RunFile, config: Config, stages: list[StageName]) -> Values:
    """Return the stored settings with `config` laid over them. Of the same config again, only its edits apply."""
    values, earlier = stored.settings, stored.config
    is_same, is_first_stage = config.name == earlier.name, not STAGES[stages[0]].starts_from
    if is_first_stage and not is_same and not config.values.get("auto"):
        values = without_withdrawn(values, stored.auto.chosen, {})
    concerned = {key: value for key, value in earlier.values.items() if is_first_stage or key in (*stages, "export")}
    values = without_withdrawn(values, concerned, config.values)

    old, new = (flattened(each.values, whole_sources=True) for each in (earlier, config))
    edits = {key: value for key, value in new.items() if not (is_same and key in old and old[key] == value)}
    edits |= {key: new.get(key) for key in _whole_budgets(edits.keys())}
    return validated(overridden(values, edits), config.name).model_dump()


def _whole_budgets(keys: Set[str]) -> set[str]:
    """Return all three budget keys of each stage that has one among `keys`, since one budget replaces all three."""
    budgets = [{f"{stage}.{budget}" for budget in BUDGETS} for stage in STAGES]
    return {key for of_stage in budgets if of_stage & keys for key in of_stage}


def _with_demo_settings(values: Values, config: Config, earlier: Config, given: set[str], started: set[str]) -> Values:
    """Apply the config's `with_primer` if SFT trains on the primer alone, and else take those settings back."""
    named = given | flattened(config.values).keys()
    keys = flattened(earlier.with_primer).keys() | flattened(config.with_primer).keys()
    keys = {key for key in keys - named - _whole_budgets(named) if key.partition(".")[0] not in started}
    defaults = flattened(Settings().model_dump())
    demo = flattened(config.with_primer) if trains_on_primer_alone(values) else {}
    return overridden(values, {key: demo.get(key, defaults.get(key)) for key in keys})


def _names_sources(flags: Flags, overrides: Values) -> bool:
    set_sources = (key for key in flattened(overrides) if re.fullmatch(r"\w+\.(val_)?sources\.[^.]+\.(path|id)", key))
    return any(map(flags.get, SOURCE_FLAGS)) or any(set_sources)


def _reset_sources(values: Values, config: Config, stages: set[StageName]) -> None:
    """Give those stages the config's sources again, so that none of the user's earlier ones is left."""
    preset = validated(config.values).model_dump()
    for stage in stages:
        values[stage] |= {key: preset[stage][key] for key in SOURCE_LISTS}
    if "sft" in stages:
        values["sft"]["added"] = []


def _stages_to_run(settings: Settings, asked: list[StageName], given: set[str], started: set[str]) -> list[StageName]:
    """Return those of the stages asked for that have something to train on."""
    stages = [each for each in asked if settings.stage(each).sources or not STAGES[each].optional] or asked
    if settings.init:  # it can stand in for the earlier stages
        stages = [each for each in stages if settings.stage(each).sources or each == stages[-1]]
        while stages[0] not in started and _is_unasked_for(settings, stages, given):
            stages = stages[1:]
    if stages == ["pretrain", "sft"] and "sft" not in started and _chats_are_unasked_for(settings, given):
        return ["pretrain"]
    return stages


def _is_unasked_for(settings: Settings, stages: list[StageName], given: set[str]) -> bool:
    """Tell whether the first of the stages would read only the demo's data, and the user brought a later one's."""
    first, *later = stages
    has_own_data = any(source.path for stage in later for source in settings.stage(stage).sources.values())
    kinds = {kind_of(name, source) for name, source in settings.stage(first).sources.items()}
    is_named = any(key.startswith(f"{first}.sources") for key in given)
    return has_own_data and kinds <= {"stdlib", "primer"} and not is_named


def _chats_are_unasked_for(settings: Settings, given: set[str]) -> bool:
    """Tell whether the user brought text of their own, and SFT would download chats that only a preset names."""
    has_own_text = any(source.path for name, source in settings.pretrain.sources.items() if name != "notes")
    downloads = any(KINDS[kind_of(name, one)].on_hub and not one.path for name, one in settings.sft.sources.items())
    return has_own_text and downloads and not any(key.startswith("sft.") for key in given if "sources" in key)


def _is_among(source: Values, earlier: Values) -> bool:
    """Tell whether one of the `earlier` sources has the same files."""
    return any([*map(absolute_path, source["path"])] == other["path"] for other in earlier.values())


def _add_chats(run: Run, sft: Values, earlier: Values, restart: bool) -> bool:
    """Add new chats to those of a finished SFT stage in `sft`, and tell whether a new stage goes on from its model."""
    folder = run.stage("sft")
    finished = folder.summary.exists() and folder.best.exists()
    if not (finished or sft["continues"]):
        return False
    new = {name: one for name, one in sft["sources"].items() if not _is_among(one, earlier)}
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
    """Return the columns that were named for an earlier table, if this one has them and names none itself."""
    from niels_gpt.data.readers.prompts import has_columns  # it imports every reader

    if source.get("prompt_columns") or source.get("answer_column") or not all(map(os.path.exists, source["path"])):
        return {}
    named: list[Any] = [{key: one.get(key) for key in ("prompt_columns", "answer_column")} for one in earlier.values()]
    fitting = (
        one for one in named if any(one.values()) and has_columns(source["path"][0], source.get("encoding"), one)
    )
    return next(fitting, {})


def _prompt_as_in_sft(values: Values) -> None:
    """Let GRPO read its tables by the columns that were named for SFT. They need not have the answers."""
    tables = values["sft"]["sources"]
    unanswered = {name: table | {"answer_column": None} for name, table in tables.items()}
    for source in (one for key in SOURCE_LISTS for one in values["grpo"][key].values() if one["path"]):
        source |= _same_columns(source, tables) or _same_columns(source, unanswered)


def _sources_in(values: Values) -> list[Values]:
    return [source for stage in STAGES for key in SOURCE_LISTS for source in values[stage][key].values()]


def _with_absolute_paths(values: Values) -> Values:
    """Make the paths absolute, so that a later command finds the same files from any directory."""
    for source in _sources_in(values):
        source["path"] = list(map(absolute_path, source["path"]))
    if values["data_dir"]:
        values["data_dir"] = absolute_path(values["data_dir"])
    if values["init"] and user_path(values["init"]).exists():
        values["init"] = absolute_path(values["init"])
    return values
