"""The commands that train a model again, from the settings that its checkpoint stores."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from niels_gpt.common.console import log, printable
from niels_gpt.config.files import DEMO, RECORD_KEY, Values, flattened, load_config
from niels_gpt.config.settings import BUDGETS, Settings, SourceSettings, validated
from niels_gpt.config.stages import STAGES
from niels_gpt.data.sources import KINDS, kind_of
from niels_gpt.formats.model_folder import HUB_ID
from niels_gpt.runs.provenance import Caveat, Stage
from niels_gpt.runtime.errors import UserError

LOCAL = "<local>"  # stands for a path
SOURCE_LISTS = ("sources", "val_sources")
# They have no bearing on the weights, and some are nobody else's business. Every other setting goes in.
LEFT_OUT = {
    *("auto", "data_dir", "export", "loggers", "self_check", "task", "continues"),
    *("sample_prompts", "sample_tokens", "log_every", "checkpoint_every", "checkpoint_time"),
}


def with_reproductions(stages: list[Stage], checkpoint: dict[str, Any]) -> list[Stage]:
    """The stages of `checkpoint`, as far as its settings tell how they were trained."""
    if not (stages and {"settings", "tally"} <= checkpoint.keys()) or stages[-1].get("own_code"):
        return stages
    *earlier, last = stages
    values, state = dict(checkpoint["settings"]), checkpoint["tally"]
    record = values.pop(RECORD_KEY)
    try:
        values = validated(values).model_dump() | {"precision": record["precision"]}
    except UserError:
        log("This release cannot read the checkpoint's settings, so the model card will not say how to train it again.")
        return stages
    continued = values[last["stage"]].get("continues")
    if last["stage"] == "sft" and state.get("replayed") is None:
        values["sft"]["replay"] = 0.0
    if record["pretraining"] and not continued and earlier and not {"reproduction", "own_code"} & earlier[-1].keys():
        earlier[-1] = _with_settings(earlier[-1], values, "best", 1.0, ["inferred"])
    values[last["stage"]]["micro_batch_size"] = record["micro_batch_size"]
    if record["pretraining"] or continued:
        values["init"] = LOCAL  # it began from the run's own earlier stage, whatever that began from
    caveats: list[Caveat] = ["extended"] if 0 < state.get("warmup_start", 0) < last["figures"]["steps"] else []
    which = "last" if "optimizer_states" in checkpoint else "best"
    if which == "last" and not state["summary"]:
        caveats.append("unfinished")
    return [*earlier, _with_settings(last, values, which, state.get("progress") or 1.0, caveats)]


def _with_settings(stage: Stage, values: Values, checkpoint: Any, progress: float, caveats: list[Caveat]) -> Stage:
    """`progress` is the share of its budget that the stage had spent."""
    name = stage["stage"]
    options = values[name] | _anonymous_sources(values[name], STAGES[name].content)
    if options["time"]:  # the steps that it allowed are the same amount of training on any machine
        options |= dict.fromkeys(BUDGETS) | {"steps": round(stage["figures"]["steps"] / progress)}
        caveats = [*caveats, "clock"]
    values = {key: value for key, value in values.items() if key not in STAGES} | {name: options}
    if values["init"]:  # that model brings its own shape and tokenizer
        init = values["init"] if HUB_ID.fullmatch(values["init"]) else LOCAL
        values |= {"init": init, "model": {"dropout": values["model"]["dropout"]}, "tokenizer": {}}
    settings = dict(_flattened(values))
    return {**stage, "reproduction": {"settings": settings, "checkpoint": checkpoint, "caveats": caveats}}


def _anonymous_sources(options: Values, content: str) -> Values:
    """Those that were read, without their paths or their names, which come from files and never decide the order."""
    lists: Values = {key: {} for key in SOURCE_LISTS}
    for key, own_name in zip(SOURCE_LISTS, (content, f"val_{content}"), strict=True):
        for name, values in options[key].items():
            source = SourceSettings.model_construct(**values)
            kind, taken = kind_of(name, source), [other for listed in lists.values() for other in listed]
            if source.weight == 0 or (kind == "notes" and not source.path):
                continue
            name = kind if KINDS[kind].credit or kind == "notes" else own_name.replace("chat", "chats")
            name += f"_{len(taken) + 1}" if name in taken else ""
            stated = None if kind == kind_of(name, source.model_copy(update={"kind": None})) else kind
            lists[key][name] = source.model_copy(update={"kind": stated}).model_dump(exclude_defaults=True)
            lists[key][name] |= {"path": LOCAL} if source.path else {}
    return lists


def _flattened(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key not in (*SOURCE_LISTS, *LEFT_OUT):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key not in LEFT_OUT:
            yield prefix + key, value


def commands(stages: list[Stage]) -> tuple[str, dict[str, str]]:
    """A shell script with a `fit` for each stage and then the `export`, and what each of its variables must name."""
    lines, checkpoint = [], None
    variables: dict[str, str] = {}
    for number, stage in enumerate(stages, 1):
        run, settings = f"runs/reproduced-{number}", dict(stage["reproduction"]["settings"])
        fit, init = f"niels-gpt fit --stage {stage['stage']} --run-dir {run}", settings.pop("init", None)
        if init == LOCAL and not checkpoint:
            fit += f" --init {_variable('start', 'the model that this training began from', variables)}"
        elif checkpoint or init:
            fit += f" --init {shlex.quote(checkpoint or _as_yaml(init))}"
        lines.append(" \\\n    --set ".join([fit, *_overrides(settings, variables)]))
        checkpoint = f"{run}/{stage['stage']}/{stage['reproduction']['checkpoint']}.ckpt"
    return "\n".join([*lines, f"niels-gpt export --model {checkpoint} --out reproduced"]), variables


def _overrides(settings: Values, variables: dict[str, str]) -> Iterator[str]:
    baseline = dict(_flattened(Settings.model_validate(load_config(DEMO).values).model_dump()))
    baseline |= dict.fromkeys(flattened(load_config(DEMO).with_primer))  # other chats would not inherit these
    for key, value in settings.items():
        last, local = key.rpartition(".")[2], []
        if last in SOURCE_LISTS and isinstance(value, dict):
            local = [name for name, source in value.items() if isinstance(source, dict) and "path" in source]
            value = value | {name: {k: v for k, v in value[name].items() if k != "path"} for name in local}
        if value if last in BUDGETS else value != baseline.get(key):  # a budget that is given replaces all three
            yield shlex.quote(f"{key}={_as_yaml(value)}")
        for name in local:
            meaning = "to validate on" if last == "val_sources" else "to train on"
            meaning += f", {value[name]['credit']}" if "credit" in value[name] else ""
            yield shlex.quote(f"{key}.{_as_yaml(name)}.path=") + _variable(name, meaning, variables)


def _variable(name: str, meaning: str, variables: dict[str, str]) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    name = f"{name}_{len(variables) + 1}" if f"{name}_PATH" in variables else name
    variables[f"{name}_PATH"] = meaning
    return f'"${name}_PATH"'


def _as_yaml(value: Any) -> str:
    """On one line. JSON is YAML, and a plain word needs no quotes."""
    word = isinstance(value, str) and re.fullmatch(r"(?i)(?!(null|true|false)$)[a-z][\w./-]*", value)
    return value if word else printable(json.dumps(value, ensure_ascii=False))
