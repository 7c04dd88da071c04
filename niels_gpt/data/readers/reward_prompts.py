"""Reads the prompts that GRPO answers, each with the row that its reward functions get."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from niels_gpt.common.paths import as_strings
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers import fields
from niels_gpt.data.readers.chats import as_turns, prompt_turns
from niels_gpt.data.readers.columns import is_message_list, json_object, nested_as_json, refuse_media
from niels_gpt.data.readers.fields import Row, first_of, is_blank, plain_name
from niels_gpt.data.readers.files import read_each, read_rows
from niels_gpt.data.readers.input_file import InputFile
from niels_gpt.data.readers.prompts import as_table_row, asking, prompt_columns
from niels_gpt.data.readers.turns import make_chat
from niels_gpt.data.records import Dropped, Record, listed
from niels_gpt.runtime.chat_format import NATIVE_FORMAT
from niels_gpt.runtime.errors import UserError

ANSWER_COLUMNS = "right_answer", *fields.ANSWER, *fields.OTHER_ANSWER


def file_prompts(files: Iterable[InputFile], dropped: Dropped, source: SourceSettings) -> Iterator[Record]:
    def read(file: InputFile) -> Iterator[Record]:
        if (rows := read_rows(replace(file, verbatim=True), dropped)) is None:  # so that columns keep their spelling
            raise UserError(f"{file.name} is plain text. Prompts need a table or JSON, with a column such as `prompt`.")
        return row_prompts(rows, dropped, source)

    return read_each(files, read, dropped)


def row_prompts(rows: Iterable[Row], dropped: Dropped, source: SourceSettings) -> Iterator[Record]:
    """Yield each prompt as a chat whose last answer is the right one, or is empty, and has the `row` as JSON."""
    sample, rows = fields.sampled(filter(lambda row: row.values, map(as_table_row, rows)), dropped)
    if not sample:
        return
    names, answers = fields.column_names(sample), as_strings(source.answer_column)
    if missing := [name for name in answers if plain_name(name) not in map(plain_name, names)]:
        raise UserError(f"{sample[0].origin} has no column {missing[0]!r}. Its columns are {listed(names)}.")
    # In a table that was made for TRL, `prompt` is often built from another column, such as `question`.
    candidates = ["prompt"] if "prompt" in names and not source.prompt_columns else names
    columns = prompt_columns(sample[0].origin, candidates, source.prompt_columns, ())
    if source.prompt_columns and not dropped.columns:
        dropped.columns = {"prompt_columns": source.prompt_columns, "answer_column": source.answer_column or []}
    for row in rows:
        values = fields.with_plain_names(*row)
        if not source.prompt_columns:
            refuse_media(values, row.origin)
        has_turns = any(is_message_list(values.get(plain_name(name)) or None) for name in columns.prompts)
        chat = asking(row, columns, fields.SYSTEM if has_turns else columns.extras(names), source)
        if isinstance(chat, str):
            dropped.leave_out(f"{row.origin}: {chat}", "rows without a prompt that can be used")
            continue
        answer = _right_answer(values, answers, row.origin)
        # As in TRL, a function gets messages if the table has messages, and else text.
        prompt = chat if has_turns or columns.messages else chat[-1]["content"]
        cells = row.values | {"prompt": prompt, "right_answer": answer}
        stored = json.dumps(dict(sorted(cells.items())), default=str)  # the keys inside a cell keep their order
        yield Record([*chat, {"role": "assistant", "content": answer or "", "row": stored}], row.origin)


def _right_answer(values: dict[str, Any], named: list[str], origin: str) -> str | None:
    """Return the row's answer as the model would write it: from its columns, or the end of its chat."""
    if len(named) > 1:
        return json_object({name: values.get(plain_name(name)) for name in named})
    if not is_blank(cell := first_of(values, map(plain_name, named or ANSWER_COLUMNS))):
        turns = as_turns("assistant", nested_as_json(cell), origin)
    else:
        turns = prompt_turns(values, origin)[-1:] if fields.holds_turns(values) else []
    for chat, *_ in make_chat([{"role": "user", "content": "?"}, *turns], origin, Dropped(), rejected=True):
        return NATIVE_FORMAT.as_text(chat)[-1]["content"]  # type: ignore[arg-type]
    return None
