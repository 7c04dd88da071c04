"""The model card that every export carries: shape, metrics, data credits and how to train it again."""

import json
import re

from niels_gpt.common.console import printable
from niels_gpt.config.stages import STAGES
from niels_gpt.formats.architectures import architecture_of, model_type_of
from niels_gpt.formats.reproduction import reproduction_section
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.provenance import Stage, holds_private_data, is_private
from niels_gpt.runs.scores import TASK_LEGEND, Scores, score_tables
from niels_gpt.runtime.model_code import BUNDLED_FILE

PRIVATE_WARNING = (
    "Private files were in the training data, and a small model can recite them. "
    "Share this model only with those who may read them."
)
SCHEMA_USE = (
    "Its answers were JSON objects with the schema below. To hold it to that, give the schema to `llama-server` as "
    "`json_schema` in a request, to Ollama as `format`, or in a file to a bundle's `--json-schema`."
)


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
        blocks += ["### Data", _credits(saved), *reproduction_section(saved)]
    return printable("\n\n".join(blocks)) + "\n"


def labels_notice(saved: SavedModel) -> str | None:
    """Return the warning that an export holds labels or enums, which are text from its training data."""
    if '"enum": [' in json.dumps(saved.task.get("schema")):
        return "Some of this model's fields choose among labels. Its files hold their names as plain text."
    if not (labels := saved.tokenizer.chat_format.labels):
        return None
    return f"This model only chooses among {len(labels):,} labels. Its files hold their names as plain text."


def _introduction(saved: SavedModel) -> list[str]:
    config = saved.model.config
    family = _escaped(model_type_of(config)) if config.transformers else architecture_of(config).title
    parameters = sum(weight.numel() for weight in saved.model.parameters())
    blocks = [f"**{PRIVATE_WARNING}**"] if holds_private_data(saved.provenance) else []
    blocks.append(
        f"A {family}-type decoder with {parameters:,} parameters: "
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
