"""The tasks, and reading their items from the hub or from local files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from pydantic import ValidationError, validate_call

from niels_gpt.common.console import log, progress
from niels_gpt.common.paths import user_path
from niels_gpt.common.storage import locked
from niels_gpt.data.examples import even_picks
from niels_gpt.data.readers.fields import Row
from niels_gpt.data.readers.files import data_files, read_rows, read_tables
from niels_gpt.data.readers.input_file import InputFile, read_text
from niels_gpt.data.records import Dropped, describe
from niels_gpt.data.sources.hub import HubSplit, download_parts
from niels_gpt.evaluation import items
from niels_gpt.evaluation.items import BadRow, Item
from niels_gpt.evaluation.own_questions import question, settled
from niels_gpt.runs.scores import TASK_NAME
from niels_gpt.runtime.chat_format import check_unicode
from niels_gpt.runtime.errors import UserError

LABELS_SUFFIX = "-labels.lst"  # PIQA's own release keeps its answers in such a file, a line for each row


@dataclass(frozen=True)
class Task:
    item: Callable[..., Item]
    hub_id: str
    split: str
    config: str | None = None
    files: str | None = None


TASKS = {
    # BLiMP has 67 configs. Asking the hub about each would use up nearly all the requests that it allows.
    "blimp": Task(items.blimp, "nyu-mll/blimp", "train", files="*/train-*.parquet"),
    "lambada": Task(items.lambada, "EleutherAI/lambada_openai", "test", "default"),
    "hellaswag": Task(items.hellaswag, "Rowan/hellaswag", "validation"),
    "piqa": Task(items.piqa, "baber/piqa", "validation"),
    "arc_easy": Task(items.arc, "allenai/ai2_arc", "test", "ARC-Easy"),
}


def parse_tasks(flags: list[str]) -> dict[str, str | None]:
    """Each task's name and its path, or None for the hub."""
    tasks: dict[str, str | None] = {}
    for flag in flags:
        name, equals, path = flag.partition("=")
        if (plain := name.lower().replace("-", "_")) in TASKS:
            name = plain
        if not re.fullmatch(TASK_NAME, name) or not (path if equals else name in TASKS):
            raise UserError(f"--task {flag} is not one of {', '.join(TASKS)}, nor of the form NAME=PATH.")
        if name in tasks:
            raise UserError(f"--task {name} is given twice. Put its files into one folder.")
        tasks[name] = path or None
    return tasks


def read_task(name: str, path: str | None, limit: int | None) -> list[Item]:
    """All items, or an even sample of `limit`."""
    dropped = Dropped()
    rows = list(_local_rows(path, dropped) if path else _hub_rows(name, dropped))
    if not rows:
        raise UserError(
            f"Task {name} has no items ({describe(dropped)}). Give JSON, JSON Lines, CSV, TSV, Parquet or Arrow."
        )
    if task := TASKS.get(name):
        cure = f"Give {name} with its answers, in the columns of {task.hub_id}."
        found = list(_parsed(rows, validate_call(task.item), cure))
    else:
        cure = f"A task other than {', '.join(TASKS)} needs rows with `question`, `choices` and `answer`."
        found = settled(name, list(_parsed(rows, question, cure)))
    if dropped:
        log(f"Dropped from {name} ({describe(dropped)})")
    return [found[pick] for pick in even_picks(len(found), limit)]


def _parsed(rows: list[Row], parse: Callable[..., Any], cure: str) -> Iterator[Any]:
    for values, origin in rows:
        if not isinstance(values, dict):
            raise UserError(f"{origin} is not an object with named fields. {cure}")
        try:
            parsed = parse(**values)
        except BadRow as error:
            raise UserError(f"{origin} {error}. {cure}") from None
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{origin} has no valid `{first['loc'][0]}` ({first['msg']}). {cure}") from None
        for text in (parsed.context, *parsed.choices):
            check_unicode(text, origin)
        yield parsed


def _local_rows(path: str, dropped: Dropped) -> Iterator[Row]:
    for file in data_files([path], dropped):
        if file.name.endswith(LABELS_SUFFIX):
            continue
        if (rows := read_rows(file, dropped)) is None:
            dropped["files that are not tables"] += 1
        else:
            yield from _with_labels(list(rows), file)


def _with_labels(rows: list[Row], file: InputFile) -> list[Row]:
    path = user_path(file.name).with_name(file.relative.stem + LABELS_SUFFIX)
    if not path.is_file():
        return rows
    labels = [label for found in data_files([str(path)], Dropped()) for label in read_text(found).split()]
    if len(labels) != len(rows):
        raise UserError(
            f"{path} has {len(labels):,} labels for the {len(rows):,} rows of {file.name}. Copy both again."
        )
    return [
        Row(values | {"label": label} if isinstance(values, dict) else values, origin)
        for (values, origin), label in zip(rows, labels, strict=True)
    ]


def _hub_rows(name: str, dropped: Dropped) -> list[Row]:
    task, downloads = TASKS[name], Path(constants.HF_ASSETS_CACHE) / "niels-gpt"
    cure = f"To read a local copy instead: --task {name}=PATH"
    split = HubSplit(task.hub_id, task.config, task.split, None, task.files)
    with locked(downloads, "data", wait=True), progress(f"fetching {name}"):
        parts = [str(part) for part in download_parts(split, downloads, cure)]
    return list(read_tables(parts, dropped))
