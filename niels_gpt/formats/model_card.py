"""The model card that every export carries: shape, measured figures and data credits."""

import re

from niels_gpt.checkpoint import SavedModel

STAGE_TITLES = {"pretrain": "Pretraining", "sft": "Fine-tuning on chats"}


def model_card(saved: SavedModel) -> str:
    """Markdown that begins with a second-level heading."""
    config = saved.model.config
    parameters = sum(weight.numel() for weight in saved.model.parameters())
    lines = [
        "## Model card",
        "",
        f"A {'Qwen3' if config.qk_norm else 'Llama'}-type decoder with {parameters:,} parameters: "
        f"{config.n_layers} layers of width {config.d_model}, a vocabulary of {config.vocab_size:,} "
        f"and a context of {config.max_seq_len:,} tokens.",
        "A model this small knows little, and states wrong things with confidence. It can recite its training text.",
    ]
    if saved.base:
        licence = saved.base["licence"] or "not stated in its files"
        lines += ["", f"Its weights come from {_plain(saved.base['name'])} (licence: {_plain(licence)})."]
    elif not any(stage["stage"] == "sft" for stage in saved.stages):
        lines += ["", "It was only pretrained: it continues text, and has not learned to answer."]
    if saved.stages:
        lines += ["", *_figures(saved), "", "### Data", "", *_credits(saved)]
    return "\n".join(lines) + "\n"


def _figures(saved: SavedModel) -> list[str]:
    lines = [
        "| Stage | Steps | Tokens | Validation loss | Perplexity | Bits per byte |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for stage in saved.stages:
        figures = stage["figures"]
        measured = figures.get("val_loss"), figures.get("val_perplexity"), figures.get("val_bits_per_byte")
        title = STAGE_TITLES[stage["stage"]] + ("" if stage["held_out"] else " (measured on its training data)")
        cells = [title, f"{figures['steps']:,}", f"{figures['tokens']:,}"]
        cells += ["not measured at this step" if value is None else f"{value:.3f}" for value in measured]
        lines.append(f"| {' | '.join(cells)} |")
    return [*lines, "", "Each stage is measured on its own validation data; for chats, on the answers alone."]


def _credits(saved: SavedModel) -> list[str]:
    sources = [(STAGE_TITLES[stage["stage"]], source) for stage in saved.stages for source in stage["sources"]]
    lines = [
        f"- {title}: {_plain(source['credit'] or 'local files, with no credit given')}" for title, source in sources
    ]
    if any(source["private"] for _, source in sources):
        lines += [
            "",
            "**Private notes were in the training data.** Share this model only with those who may read them.",
        ]
    return list(dict.fromkeys(lines))


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))
