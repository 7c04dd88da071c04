"""The model card that every export carries: shape, metrics, data credits and how to train it again."""

import re
from itertools import takewhile

from niels_gpt import __version__
from niels_gpt.common.console import printable
from niels_gpt.config.stages import STAGES
from niels_gpt.formats.architectures import architecture_of
from niels_gpt.formats.reproduction import commands
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.provenance import Caveat, Stage, holds_private_data, is_private, weights_sha256
from niels_gpt.runs.scores import TASK_LEGEND, Scores, score_tables

PRIVATE_WARNING = (
    "Private files were in the training data, and a small model can recite them. "
    "Share this model only with those who may read them."
)
CAVEATS: dict[Caveat, str] = {
    "clock": "had a budget in time. The command takes about as many steps, and gives a similar model.",
    "extended": "got a larger budget after it had finished. The command trains in one go, and gives another model.",
    "unfinished": "had not finished. The command spends the budget of its settings.",
    "inferred": "is given with the settings that the run held when the next stage began.",
}


def model_card(saved: SavedModel, scores: Scores | None) -> str:
    """Markdown that begins with a second-level heading."""
    blocks = ["## Model card", *_introduction(saved)]
    if saved.stages:
        blocks += _metrics(saved)
    if scores:
        blocks += _scores(scores)
    if saved.stages:
        blocks += ["### Data", _credits(saved), *_reproduction(saved)]
    return printable("\n\n".join(blocks)) + "\n"


def labels_notice(saved: SavedModel) -> str | None:
    """That the export of a specialist holds text from its training data."""
    if not (labels := saved.tokenizer.chat_format.labels):
        return None
    return f"This model only chooses among {len(labels):,} labels. Its files hold their names as plain text."


def _introduction(saved: SavedModel) -> list[str]:
    config = saved.model.config
    parameters = sum(weight.numel() for weight in saved.model.parameters())
    blocks = [f"**{PRIVATE_WARNING}**"] if holds_private_data(saved.provenance) else []
    blocks.append(
        f"A {architecture_of(config).title}-type decoder with {parameters:,} parameters: "
        f"{config.n_layers} layers of width {config.d_model}, a vocabulary of {config.vocab_size:,} "
        f"and a context of {config.max_seq_len:,} tokens.\n"
        "A model this small knows little, and states wrong things with confidence. It can recite its training text."
    )
    if notice := labels_notice(saved):
        blocks.append(notice)
    if saved.base:
        licence = saved.base["licence"] or "not stated in its files"
        blocks.append(f"Its weights come from {_plain(saved.base['name'])} (licence: {_plain(licence)}).")
    if not has_learned_to_answer(saved):
        blocks.append("It was only pretrained: it continues text, and has not learned to answer.")
    return blocks


def has_learned_to_answer(saved: SavedModel) -> bool:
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
    return [
        _table(["stage", "steps", "tokens", "validation loss", "perplexity", "bits per byte"], rows),
        "Each stage is measured on its own validation data; for chats, on the answers alone.",
    ]


def _scores(scores: Scores) -> list[str]:
    weights = f"quantised to {_plain(scores.quantize)}" if scores.quantize else "in FP32"
    blocks = ["### Scores", f"Measured by `niels-gpt evaluate`, with the weights {weights}."]
    for table in score_tables(scores.by_name()):
        headings, *rows = table.lines()
        blocks.append(_table(headings, rows))
    if scores.tasks:
        sources = ", ".join(f"{name} ({task.source or 'source unknown'})" for name, task in scores.tasks.items())
        blocks.append(f"The items of {_plain(sources)} were asked with no examples in the prompt. {TASK_LEGEND}")
    return blocks


def _credits(saved: SavedModel) -> str:
    lines = [
        f"- {_title(stage)}: {_plain(source['credit'] or 'local files')}" + (" (private)" if is_private(source) else "")
        for stage in saved.stages
        for source in stage["sources"]
    ]
    return "\n".join(dict.fromkeys(lines))


def _reproduction(saved: SavedModel) -> list[str]:
    """The commands begin after the last stage whose settings are unknown."""
    stages = list(takewhile(lambda stage: "reproduction" in stage, saved.stages[::-1]))[::-1]
    if not stages:
        return []
    script, variables = commands(stages)
    blocks = ["### Training it again"]
    if variables:
        blocks.append("Set each of these shell variables to a file, a folder, or a list such as `[a.txt, b.txt]`:")
        blocks.append("\n".join(f"- `{name}`: {_plain(meaning)}" for name, meaning in variables.items()))
    blocks += [f"With niels-gpt {__version__}:", f"```sh\n{script}\n```"]
    caveats = [
        f"- {_title(stage)} {CAVEATS[caveat]}" for stage in stages for caveat in stage["reproduction"]["caveats"]
    ]
    blocks.append(
        "On a CPU, the same data, processor, library versions and number of threads give the same weights, unless "
        "settings were changed on a resume. `niels-gpt evaluate --json` gives their `weights_sha256`, which here is\n"
        f"`{weights_sha256(saved.model)}`."
    )
    return [*blocks, "\n".join(caveats)] if caveats else blocks


def _title(stage: Stage) -> str:
    title = STAGES[stage["stage"]].title
    return title[0].upper() + title[1:]


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [[heading[0].upper() + heading[1:] for heading in headings], ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))
