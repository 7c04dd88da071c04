"""Reads the sheets of an Excel workbook as CSV files."""

import csv
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.parsers import expat

from niels_gpt.data.readers import fields
from niels_gpt.data.readers.csv_rows import find_layout
from niels_gpt.data.readers.input_file import InputFile, text_chunks
from niels_gpt.data.records import Dropped, listed
from niels_gpt.runtime.errors import UserError

_MAX_PADDED_COLUMNS = 256


class _Sheet(NamedTuple):
    file: InputFile
    columns: frozenset[str]
    rows: int


def data_sheets(file: InputFile, asked: Sequence[str], dropped: Dropped) -> list[InputFile]:
    """Return the sheets that hold the data, and leave out others, such as a legend or a list of contacts.

    `asked` are the columns that the user named.
    """
    if not (sheets := list(_visible_sheets(file))):
        return []
    columns = _data_columns(file, sheets, frozenset(map(fields.plain_name, asked)))
    kept = [sheet.file for sheet in sheets if columns <= sheet.columns]
    for sheet in sheets:
        if not columns <= sheet.columns:
            dropped.leave_out(sheet.file.name, "sheets with other columns")
    return [replace(sheet, named=file.named and len(kept) == 1) for sheet in kept]


def _data_columns(file: InputFile, sheets: list[_Sheet], asked: frozenset[str]) -> frozenset[str]:
    """Return the columns that a sheet of data has: those asked for, or else the first table's."""
    if asked and any(asked <= sheet.columns for sheet in sheets):
        return asked
    usual = [sheet for sheet in sheets if fields.has_chat(set(sheet.columns)) or sheet.columns & set(fields.TEXT)]
    first = (usual or sheets)[0].columns
    rows: Counter[frozenset[str]] = Counter()
    for sheet in usual or sheets:
        rows[first if first <= sheet.columns else sheet.columns] += sheet.rows
    if (largest := max(rows, key=rows.__getitem__)) != first:
        raise UserError(
            f"{file.name} has a sheet with the columns {listed(sorted(first))} and a longer one with "
            f"{listed(sorted(largest))}, and either could be the data. Name the columns with --prompt-column and "
            "--answer-column, or hide the other sheets."
        )
    return first


def _visible_sheets(file: InputFile) -> Iterator[_Sheet]:
    from openpyxl import load_workbook

    folder = tempfile.TemporaryDirectory()  # It is deleted with the last sheet that refers to it.
    with file.open_seekable() as stream:
        sheets = load_workbook(stream, read_only=True, data_only=True).worksheets
        for number, sheet in enumerate(sheet for sheet in sheets if sheet.sheet_state == "visible"):
            size = filled_rows = 0
            with Path(folder.name, str(number)).open("w", encoding="utf-8", errors="replace", newline="") as out:
                writer = csv.writer(out)
                for row in _rows(sheet):
                    size += writer.writerow(row)
                    filled_rows += any(row)
                    file.unpack_limit.reach((file.stored, number), size)
            table = replace(
                file,
                name=f"{file.name}, sheet {sheet.title}",
                relative=file.relative.with_suffix(".sheet"),
                stored=lambda name=str(number): Path(folder.name, name).open("rb"),  # type: ignore[misc]  # noqa: SIM115
                packed=False,
            )
            if layout := find_layout(next(text_chunks(table), ""), table.suffix):
                yield _Sheet(table, frozenset(map(fields.plain_name, layout.header)) - {""}, filled_rows)


def _rows(sheet: Any) -> Iterator[list[str]]:
    """Yield the text of each row's cells. A cell that is merged over several rows gives its text to each."""
    width = min(sheet.max_column or 0, _MAX_PADDED_COLUMNS)
    sheet.reset_dimensions()  # Some programs state them wrongly.
    merged = _merged_cells(sheet)
    above: dict[int, tuple[int, str]] = {}  # For each column, the last row and the text of its latest merged cell.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        row = [*map(_cell_text, cells), *[""] * (width - len(cells))] if cells else []
        for column, text in enumerate(row):
            if (number, column) in merged:
                above[column] = merged[number, column], text
        for column, (last_row, text) in above.items():
            if number <= last_row and any(row):
                row += [""] * (column + 1 - len(row))
                row[column] = text
        yield row


def _merged_cells(sheet: Any) -> dict[tuple[int, int], int]:
    """Map the row (from 1) and the column (from 0) of each merged cell to its last row.

    openpyxl reports merged cells only if it holds the whole workbook in memory, so this reads the sheet's XML.
    """
    from openpyxl.utils import range_boundaries

    merged = {}

    def note(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            left, top, _, bottom = range_boundaries(attributes["ref"])
            if left and top and bottom:
                merged[top, left - 1] = bottom

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    with sheet._get_source() as xml:
        parser.ParseFile(xml)
    return merged


def _cell_text(cell: Any) -> str:
    """Return the stored value, with the percent sign or the leading zeros without which it means something else."""
    value, shown = cell.value, cell.number_format or ""
    if value is None or cell.data_type == "e":  # An error such as #N/A is no value.
        return ""
    if type(value) in (int, float) and re.fullmatch(r"00+|0(\.0+)?%", shown):
        return f"{value * 100:.12g}%" if "%" in shown else f"{value:0{len(shown)}.0f}"
    text = str(value).replace("_x000D_", "\r")
    return text if isinstance(value, str) else text.removesuffix(" 00:00:00").removesuffix(".0")
