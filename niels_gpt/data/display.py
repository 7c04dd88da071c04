"""Prints how sources were understood, a table of them, and sequences as the model will see them."""

from contextlib import closing
from itertools import groupby
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from niels_gpt.common.console import log, printable
from niels_gpt.config.settings import Settings
from niels_gpt.config.stages import STAGES, UNITS, StageName
from niels_gpt.data.drop_report import DROP_REPORT_FILE, read_drop_report
from niels_gpt.data.examples import Example
from niels_gpt.data.records import MASKED, NAMES_SHOWN, Dropped, describe
from niels_gpt.data.sources import active_sources
from niels_gpt.data.sources.read import read_stage_source
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runtime.chat_format import NATIVE_FORMAT

SUPERVISED_MARKS = "⟦⟧"
_EXAMPLE_TURNS, _EXAMPLE_CHARS = 5, 160


def preview_sources(settings: Settings, stage: StageName) -> None:
    """Say how the start of each local source is understood, or raise what reading it would. Nothing is downloaded."""
    for name, source in active_sources(settings, stage).items():
        if not source.path:
            continue
        with closing(read_stage_source(settings, stage, name, source, dropped := Dropped())) as records:
            record = next(records)
        log(f"Source {name}, as understood from {record.origin}:")
        for line in dropped.understood_lines():
            log(f"  {line}")
        turns: list[Any] = (
            [{"role": "text", "content": record.content}] if isinstance(record.content, str) else record.content
        )
        turns = NATIVE_FORMAT.as_text(
            turns + [turn["rejected"] | {"role": "rejected"} for turn in turns if "rejected" in turn]
        )
        for turn in [turn for turn in turns if turn["content"]][:_EXAMPLE_TURNS]:
            text = turn["content"].strip()
            shown = text[:_EXAMPLE_CHARS].replace("\n", "\\n") + "..." * (len(text) > _EXAMPLE_CHARS)
            log(f"  {turn['role']}{' (masked)' * (MASKED.keys() <= turn.keys())}: {shown}")


def print_table(data: StageData, stream: TextIO) -> None:
    table = Table(data.stage, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in (UNITS[STAGES[data.stage].content], "held out", "tokens", "bytes/token", "share", "repeats"):
        table.add_column(heading, justify="right")
    for name, row in data.table.items():
        use = row["planned"]
        table.add_row(
            Text(name),
            *(f"{row[key]:,}" for key in ("documents", "held_out", "tokens")),
            f"{row['bytes_per_token']:.2f}",
            *((f"{use['share']:.1%}", f"{use['repeats']:.2f}") if use else ("-", "-")),
        )
    Console(file=stream, width=None if stream.isatty() else 160, force_jupyter=False).print(table)
    for name, source in data.sources.items():
        cache, dropped = data.caches[source.folder], Dropped(data.dropped[name])
        dropped.files = read_drop_report(cache.folder).files
        if dropped:
            print(printable(f"Dropped from {name} ({describe(dropped)})"), file=stream)
        if any(len(files) > NAMES_SHOWN for files in dropped.files.values()):
            print(printable(f"All their names are in {cache.folder / DROP_REPORT_FILE}"), file=stream)


def warn_of_limits(data: StageData) -> None:
    for name, row in data.table.items():
        if row["warning"]:
            log(f"Warning: source {name} {row['warning']}")
    if not data.held_out:
        log("There is too little data to hold any out, so the validation figures are those of the training data.")
    limit = data.settings.max_repeats
    if data.planned_draws >= sum(data.limits.values()) + data.settings.batch_size:  # a last step is always whole
        repeats = max(use["repeats"] for use in data.usage(data.planned_draws).values())
        log(
            f"All sources are spent before the budget is: the data will be repeated about "
            f"{repeats:.1f} times, more than {data.stage}.max_repeats ({limit:g}). "
            "The model may learn it by heart. More data or a smaller budget avoids that."
        )
        return
    for name, weight in data.weights.items():
        if data.shares[name] < weight * 0.99:
            log(
                f"Source {name} is spent after {limit:g} repeats, so it makes up {data.shares[name]:.1%} of the mix "
                f"instead of {weight:.1%}. The other sources take the rest."
            )


def print_examples(data: StageData, tokenizer: TextTokenizer, number: int, stream: TextIO) -> None:
    """Print the first `number` sequences that training draws from each source."""
    for name, examples in data.train.items():
        for place in range(min(number, len(examples))):
            example = examples.draw(place)
            marked = "all is supervised" if example.supervised is None else f"supervised text is in {SUPERVISED_MARKS}"
            print(f"\n--- {name}, example {place + 1}; {marked}", file=stream)
            print(printable(_marked(example, tokenizer)), file=stream)


def _marked(example: Example, tokenizer: TextTokenizer) -> str:
    if example.supervised is None:
        return tokenizer.decode(example.ids.tolist())
    spans = groupby(zip(example.supervised, example.ids.tolist(), strict=True), key=lambda pair: pair[0])
    texts = [(supervised, tokenizer.decode([token for _, token in span])) for supervised, span in spans]
    return "".join(text.join(SUPERVISED_MARKS) if supervised else text for supervised, text in texts)
