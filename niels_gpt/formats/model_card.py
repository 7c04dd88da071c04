"""The model card that every export carries: shape, metrics, data credits and how to train it again."""

import json
import re
from itertools import takewhile
from typing import Any

from niels_gpt import __version__
from niels_gpt.common.console import log, printable
from niels_gpt.config.files import RECORD_KEY, Values, flattened, overridden, yaml_text
from niels_gpt.config.settings import BUDGETS, Settings
from niels_gpt.config.stages import STAGES
from niels_gpt.data.sources import kind_of
from niels_gpt.formats.architectures import architecture_of
from niels_gpt.formats.model_folder import HUB_ID
from niels_gpt.runs.checkpoint import SavedModel, settings_of
from niels_gpt.runs.provenance import Caveat, Stage, holds_private_data, is_private, weights_sha256
from niels_gpt.runs.scores import TASK_LEGEND, Scores, score_tables
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model_code import BUNDLED_FILE

PRIVATE_WARNING = (
    "Private files were in the training data, and a small model can recite them. "
    "Share this model only with those who may read them."
)
SCHEMA_USE = (
    "Its answers were JSON objects with the schema below. To hold it to that, give the schema to `llama-server` as "
    "`json_schema` in a request, to Ollama as `format`, or in a file to a bundle's `--json-schema`."
)

LOCAL = "<local>"  # stands for a path
# These have no bearing on the weights, and some are nobody else's business. Every other setting goes in.
LEFT_OUT = {"auto", "data_dir", "export", "loggers", "self_check"}
LEFT_OUT_OF_A_STAGE = {
    *("task", "continues", "sample_prompts", "sample_tokens", "log_every", "checkpoint_every", "checkpoint_time")
}
CAVEATS: dict[Caveat, str] = {
    "clock": "The stage had a budget in time. These settings take about as many steps, and give a similar model.",
    "extended": "The stage got a larger budget after it had finished. Training in one go gives another model.",
    "unfinished": "The stage had not finished. These settings spend its whole budget.",
    "early": "The stage was ended early with `--finish`. Training in one go gives another model.",
    "inferred": "These are the settings that the run held when the next stage began.",
}


def model_card(saved: SavedModel, scores: Scores | None) -> str:
    """Return the card as Markdown that begins with a second-level heading."""
    blocks = ["## Model card", *_introduction(saved)]
    if "schema" in saved.task:
        blocks += ["### Fields", SCHEMA_USE, "    " + json.dumps(saved.task["schema"], ensure_ascii=False)]
    if saved.stages:
        blocks += _metrics(saved)
    if scores:
        blocks += _scores(scores)
    if saved.stages:
        blocks += ["### Data", _credits(saved), *_reproduction_section(saved)]
    return printable("\n\n".join(blocks)) + "\n"


def labels_notice(saved: SavedModel) -> str | None:
    """Return the warning that an export holds labels or enums, which are text from its training data."""
    if '"enum": [' in json.dumps(saved.task.get("schema")):
        return "Some of this model's fields choose among labels. Its files hold their names as plain text."
    if not (labels := saved.tokenizer.chat_format.labels):
        return None
    return (
        f"This model only chooses among {len(labels):,} labels. Its files hold their names as plain text, and may "
        "hold words that recur in its training rows."
    )


def _introduction(saved: SavedModel) -> list[str]:
    config = saved.model.config
    family = json.loads(config.transformers)["model_type"] if config.transformers else architecture_of(config).title
    parameters = sum(weight.numel() for weight in saved.model.parameters())
    blocks = [f"**{PRIVATE_WARNING}**"] if holds_private_data(saved.provenance) else []
    blocks.append(
        f"A {_escaped(family)}-type decoder with {parameters:,} parameters: "
        f"{config.n_layers} layers of width {config.d_model}, a vocabulary of {config.vocab_size:,} "
        f"and a context of {config.max_seq_len:,} tokens.\n"
        "A model this small knows little, and states wrong things with confidence. It can recite its training text."
    )
    if config.model_code:
        blocks.append(f"Its layers were changed by `{BUNDLED_FILE}`, which `inference.py` runs.")
    if notice := labels_notice(saved):
        blocks.append(notice)
    if saved.base:
        licence = saved.base["licence"] or "not stated in its files"
        blocks.append(f"Its weights come from {_escaped(saved.base['name'])} (licence: {_escaped(licence)}).")
    if not has_learned_to_answer(saved):
        blocks.append("It was only pretrained: it continues text, and has not learned to answer.")
    return blocks


def has_learned_to_answer(saved: SavedModel) -> bool:
    """Tell whether the model was trained on chats, here or before it was imported."""
    began_as_chat_model = saved.base is not None and saved.tokenizer.chat_format.stop_id not in saved.untrained_ids
    return began_as_chat_model or any(STAGES[stage["stage"]].content != "text" for stage in saved.stages)


def _metrics(saved: SavedModel) -> list[str]:
    rows = []
    for stage in saved.stages:
        metrics = stage["figures"]
        measured = metrics.get("val_loss"), metrics.get("val_perplexity"), metrics.get("val_bits_per_byte")
        title = _title(stage) + ("" if stage["held_out"] else " (measured on its training data)")
        cells = ["not measured at this step" if value is None else f"{value:.3f}" for value in measured]
        rows.append([title, f"{metrics['steps']:,}", f"{metrics['tokens']:,}", *cells])
    has_rewards = any(STAGES[stage["stage"]].metric == "reward" for stage in saved.stages)
    return [
        _table(["stage", "steps", "tokens", "validation loss", "perplexity", "bits per byte"], rows),
        "Each stage is measured on its own validation data; for chats, on the answers alone."
        + " GRPO's loss is the mean reward of its answers, negated." * has_rewards,
    ]


def _scores(scores: Scores) -> list[str]:
    weights = f"quantised to {_escaped(scores.quantize)}" if scores.quantize else "in FP32"
    blocks = ["### Scores", f"Measured by `niels-gpt evaluate`, with the weights {weights}."]
    for table in score_tables(scores.by_name()):
        headings, *rows = table.lines()
        if table.title == "fields":  # Their names come from the user's data.
            rows = [[_escaped(name), *cells] for name, *cells in rows]
        blocks.append(_table(headings, rows))
    if scores.tasks:
        sources = ", ".join(f"{name} ({task.source or 'source unknown'})" for name, task in scores.tasks.items())
        blocks.append(f"The items of {_escaped(sources)} were asked with no examples in the prompt. {TASK_LEGEND}")
    return blocks


def _credits(saved: SavedModel) -> str:
    lines = [
        f"- {_title(stage)}: {_escaped(source['credit'] or 'local files')}"
        + (" (private)" if is_private(source) else "")
        for stage in saved.stages
        for source in stage["sources"]
    ]
    return "\n".join(dict.fromkeys(lines))


def _title(stage: Stage) -> str:
    title = STAGES[stage["stage"]].title
    return title[0].upper() + title[1:]


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [[heading[0].upper() + heading[1:] for heading in headings], ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))


# How to train the model again. The settings come from its checkpoint, without anything private.


def with_reproductions(stages: list[Stage], checkpoint: dict[str, Any]) -> list[Stage]:
    """Add the checkpoint's settings to its last stage, and to the one before if that was of the same run."""
    if not (stages and {"settings", "tally"} <= checkpoint.keys()) or stages[-1].get("own_code"):
        return stages
    *earlier, last = stages
    record, state = checkpoint["settings"][RECORD_KEY], checkpoint["tally"]
    try:
        settings = settings_of(checkpoint).model_copy(update={"precision": record["precision"]})
    except UserError:
        log("This release cannot read the checkpoint's settings, so the model card will not say how to train it again.")
        return stages

    continued = last["stage"] == "sft" and settings.sft.continues
    if record["pretraining"] and not continued and earlier and not {"reproduction", "own_code"} & earlier[-1].keys():
        earlier[-1] = _with_settings(earlier[-1], settings, "best", 1.0, ["inferred"])
    if record["pretraining"] or continued:  # it began from the run's own earlier stage, whatever that began from
        settings = settings.model_copy(update={"init": LOCAL})
    if last["stage"] == "sft" and state.get("replayed") is None:
        settings = settings.with_stage("sft", replay=0.0)
    settings = settings.with_stage(last["stage"], micro_batch_size=record["micro_batch_size"])

    caveats: list[Caveat] = ["extended"] if 0 < state.get("warmup_start", 0) < last["figures"]["steps"] else []
    caveats += ["early"] if state.get("early_decay") else []
    which = "last" if "optimizer_states" in checkpoint else "best"
    if which == "last" and not state["summary"]:
        caveats.append("unfinished")
    return [*earlier, _with_settings(last, settings, which, state.get("progress") or 1.0, caveats)]


def _with_settings(stage: Stage, settings: Settings, which: Any, progress: float, caveats: list[Caveat]) -> Stage:
    """Add the settings that bear on `stage`, which had spent the fraction `progress` of its budget."""
    own = settings.stage(stage["stage"])
    options: Values = own.model_dump(exclude=LEFT_OUT_OF_A_STAGE) | {"sources": {}, "val_sources": {}}
    # The name of a source comes from a file, and never decides the order of data, so its kind takes its place.
    for key in ("sources", "val_sources"):
        for name, source in getattr(own, key).items():
            kind, taken = kind_of(name, source), [*options["sources"], *options["val_sources"]]
            if source.weight != 0 and (source.path or kind != "notes"):
                anonymous = source.model_dump(exclude_defaults=True) | {"kind": kind}
                name = f"{kind}_{len(taken) + 1}" if kind in taken else kind
                options[key][name] = anonymous | ({"path": LOCAL} if source.path else {})
    if own.time:  # the steps that it allowed are the same amount of training on any machine
        options |= dict.fromkeys(BUDGETS) | {"steps": round(stage["figures"]["steps"] / progress)}
        caveats = [*caveats, "clock"]

    values = settings.model_dump(exclude={*STAGES, *LEFT_OUT})
    if settings.init:  # that model brings its own shape and tokenizer
        init = settings.init if HUB_ID.fullmatch(settings.init) else LOCAL
        values |= {"init": init, "model": {"dropout": settings.model.dropout}, "tokenizer": {}}
    dotted = flattened(values) | {f"{stage['stage']}.{key}": value for key, value in options.items()}
    return {**stage, "reproduction": {"settings": dotted, "checkpoint": which, "caveats": caveats}}


def _reproduction_section(saved: SavedModel) -> list[str]:
    """Return the model card's paragraphs with a config for each stage after the last whose settings are unknown."""
    stages = list(takewhile(lambda stage: "reproduction" in stage, saved.stages[::-1]))[::-1]
    if not stages or saved.code:  # the earlier stages may have had other code, or none
        return []
    blocks = [
        "### Training it again",
        f"These configs are for niels-gpt {__version__}. Save each under the name in its first line, "
        f"put your own path in the place of any `{LOCAL}`, and run that line.",
    ]
    defaults, checkpoint = flattened(Settings().model_dump()), None
    for number, stage in enumerate(stages, 1):
        name, reproduction = f"stage-{number}", stage["reproduction"]
        values: Values = reproduction["settings"] | ({"init": checkpoint} if checkpoint else {})
        config = overridden({}, {key: value for key, value in values.items() if value != defaults.get(key, {})})
        blocks.append(f"```yaml\n# niels-gpt fit --stage {stage['stage']} --config {name}.yaml\n{yaml_text(config)}```")
        blocks += [CAVEATS[caveat] for caveat in reproduction["caveats"]]
        checkpoint = f"runs/{name}/{stage['stage']}/{reproduction['checkpoint']}.ckpt"
    blocks.append(
        f"The model is then `{checkpoint}`. On a CPU, the same data, processor, library versions and number of threads "
        "give the same weights, unless settings were changed on a resume. `niels-gpt evaluate --json` gives their "
        f"`weights_sha256`, which here is\n`{weights_sha256(saved.model)}`."
    )
    return blocks
