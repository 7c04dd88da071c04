"""Reads the rows of CSV and TSV files, as spreadsheets and people save them."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from statistics import mode
from typing import NamedTuple

from niels_gpt.data.readers import fields
from niels_gpt.data.readers.input_file import MAX_ROW_CHARS, InputFile, text_lines
from niels_gpt.data.records import Dropped
from niels_gpt.runtime.errors import UserError

DELIMITERS = {".csv": ",\t;|", ".tsv": ",\t;|", ".sheet": ","}  # a workbook's sheets are turned into the last
_SAMPLE_ROWS = 50
_MAX_TITLE_ROWS = 3  # where a header is in doubt
_DECLARATION = re.compile(r'"?sep=([^\n"])"?[,;\t]*\n', re.IGNORECASE)
_COLUMN_NAME = re.compile(r"[\w.#-]*([\w.#-] [\w.#-]+)?")


class Layout(NamedTuple):
    merit: tuple[bool, bool, float, int]  # a known header, several columns, the share of rows as wide, the width
    delimiter: str
    title_rows: int  # above the header, not counting blank ones
    header: list[str]


def find_layout(head: str, suffix: str) -> Layout | None:
    """Return the layout of the table that begins with `head`, or None for prose."""
    if declared := _DECLARATION.match(head):
        return _layout(head[declared.end() :], declared[1], True)
    cells = set(re.split(r'[,;\t\n"]', head[:2048].lower()))  # spares nearly all prose from being parsed
    if suffix not in DELIMITERS and not fields.has_chat(cells) and cells.isdisjoint(fields.TEXT):
        return None
    layouts = (_layout(head, delimiter, suffix in DELIMITERS) for delimiter in DELIMITERS.get(suffix, ",\t;"))
    return max(filter(None, layouts), key=lambda layout: layout.merit, default=None)


def _layout(head: str, delimiter: str, is_table: bool) -> Layout | None:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # reading the whole file reports it
        rows.extend(islice(filter(_filled, csv.reader(io.StringIO(head), delimiter=delimiter)), _SAMPLE_ROWS))
    if not rows:
        return None
    full = next(at for at, cells in enumerate(rows) if _filled(cells) >= min(mode(map(_filled, rows)), 2))
    known = [at for at, cells in enumerate(rows) if _is_known_header(cells, rows[:at])]
    at = max(known, key=lambda at: _filled(rows[at]), default=full)
    header, below = rows[at], rows[at + 1 :]
    width, regular = len(header), sum(len(cells) == len(header) for cells in below) / max(len(below), 1)
    is_plain = width > 1 and regular >= 0.9 and at <= _MAX_TITLE_ROWS and all(map(_COLUMN_NAME.fullmatch, header))
    merit = bool(known), width > 1 and regular >= 0.5, regular, width
    return Layout(merit, delimiter, at, header) if is_table or (is_plain and known) else None


def _is_known_header(cells: list[str], above: list[list[str]]) -> bool:
    names = {fields.plain_name(cell).strip('"') for cell in cells}
    # A lone word such as "story" is a value, not a name, if it stands below a row that could be the header.
    may_follow_title = len(above) <= _MAX_TITLE_ROWS and not _reads_like_a_title(cells)
    is_first = all(_filled(row) < _filled(cells) or (may_follow_title and _reads_like_a_title(row)) for row in above)
    is_known = not names.isdisjoint(fields.TEXT + fields.MESSAGES)
    return fields.has_chat(names - set(fields.MESSAGES)) or (is_first and is_known)


def _reads_like_a_title(cells: list[str]) -> bool:
    """Tell whether a row is one phrase, a phrase that was split at its comma, or a label and a date."""
    is_split = any(cell.startswith(" ") or cell[:1].isdigit() for cell in cells[1:])
    return " " in "".join(cells).strip() if _filled(cells) == 1 else is_split


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def csv_rows(file: InputFile, layout: Layout, dropped: Dropped) -> Iterator[fields.Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    declared = bool(_DECLARATION.match(next(text_lines(file), "")))
    reader = csv.reader(
        islice(text_lines(file), declared, None),
        delimiter=layout.delimiter,
        skipinitialspace=len(layout.header) > 1 and all(name.startswith(" ") for name in layout.header[1:]),
        quoting=csv.QUOTE_NONE if layout.delimiter == "\t" and _has_bare_quotes(file) else csv.QUOTE_MINIMAL,
        strict=True,
    )
    line, titles, header, names = 1 + declared, layout.title_rows, None, []
    try:
        for cells in reader:
            origin, line = f"{file.name}, line {line}", reader.line_num + 1 + declared
            if (not _filled(cells) or cells == header) and not (file.verbatim and header):
                dropped["repeated headers" if cells == header else "blank rows"] += 1
            elif titles:
                dropped["rows above a table's header"] += 1
                titles -= 1
            elif header is None:
                header, spelled = cells, [name.strip() or f"column {at}" for at, name in enumerate(cells, 1)]
                plain = fields.plain_names(spelled, origin)
                names = spelled if file.verbatim else plain
            elif _filled(cells[len(names) :]):
                cure = f"Put double quotes around a cell that holds {layout.delimiter!r}."
                raise UserError(f"{origin} has {len(cells)} cells, but the header has {len(names)}. {cure}")
            else:
                yield fields.Row(dict(zip_longest(names, cells[: len(names)], fillvalue="")) if cells else {}, origin)
    except csv.Error as error:
        cure = 'Close each quoted cell, and write a quote inside one as "".'
        raise UserError(f"{file.name}, line {line} begins a row that is not valid CSV ({error}). {cure}") from None


def _has_bare_quotes(file: InputFile) -> bool:
    """Tell whether a TSV file was written without quoting, so that a quote in it is only text."""
    with suppress(csv.Error):
        deque(csv.reader(text_lines(file), delimiter="\t", strict=True), maxlen=0)
        return False
    return len({line.count("\t") for line in text_lines(file) if "\t" in line}) <= 1
