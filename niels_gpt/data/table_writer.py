"""Writes rows as CSV, Excel, JSON Lines or Parquet, by the name of the file."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable
from datetime import date
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from niels_gpt.common.console import log
from niels_gpt.common.paths import user_path
from niels_gpt.common.storage import write_output
from niels_gpt.data.readers.fields import as_text
from niels_gpt.data.readers.predictions import FORMULA
from niels_gpt.runtime.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa

Rows = Iterable[dict[str, Any]]

EXCEL_ROWS, EXCEL_COLUMNS, EXCEL_CELL_CHARS, EXCEL_DIGITS, EXCEL_FIRST_YEAR = 1_048_576, 16_384, 32_767, 15, 1900

# A workbook spells a character that XML forbids as _xHHHH_, so text that looks like that has its underscore escaped.
_NEEDS_EXCEL_ESCAPE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def check_table_name(path: Path, flag: str, inputs: list[str]) -> None:
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UserError(f"{flag} must name a file that ends in {', '.join(_WRITERS)} (found {path}).")
    if any(path.resolve().is_relative_to(user_path(given).resolve()) for given in inputs):
        raise UserError(f"{flag} {path} would change the input. Name a file elsewhere.")


def check_rows_fit(path: Path, rows: Rows) -> None:
    """Refuse rows that the format of `path` cannot hold, before any work is spent on them."""
    if path.suffix.lower() == ".xlsx":
        for number, row in enumerate(rows, 2):
            _check_excel_limits(number, list(row.values()))


def write_table(path: Path, names: list[str], rows: Rows) -> None:
    """Write the columns `names` of the rows. The file appears only when it is whole."""
    with write_output(path) as file:
        _WRITERS[path.suffix.lower()](file, names, rows)


def write_extended_parquet(path: Path, table: "pa.Table", names: list[str], rows: Rows) -> None:
    """Write an Arrow table as it is, with its types, followed by the columns `names` of `rows`."""
    from pyarrow import parquet

    for name, column in _arrow_columns(names, rows).items():
        table = table.append_column(name, column)
    with write_output(path) as file:
        parquet.write_table(table, file)


def _write_csv(file: BinaryIO, names: list[str], rows: Rows) -> None:
    """Write a byte order mark, by which Excel knows UTF-8, and an apostrophe before what looks like a formula."""
    stream = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    writer, guarded = csv.writer(stream), 0
    for cells in _header_and_cells(names, rows):
        texts = [_text(cell) for cell in cells]
        written = [f"'{text}" if FORMULA.match(text) else text for text in texts]
        guarded += sum(before != after for before, after in zip(texts, written, strict=True))
        writer.writerow(written)
    stream.detach()
    if guarded:
        log(
            f"Cells that got an apostrophe in front, so that a spreadsheet does not run them as formulas: {guarded:,}. "
            "A file that ends in .xlsx, .jsonl or .parquet holds them unchanged."
        )


def _write_excel(file: BinaryIO, names: list[str], rows: Rows) -> None:
    from openpyxl import Workbook

    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for number, cells in enumerate(_header_and_cells(names, rows), 1):
        _check_excel_limits(number, cells)
        sheet.append([_excel_cell(sheet, cell) for cell in cells])
    book.save(file)


def _excel_cell(sheet: Any, value: Any) -> Any:
    """Keep the type of a number or a date that Excel can hold exactly, and make text of all else."""
    from openpyxl.cell import WriteOnlyCell

    if not (text := _excel_text(value)):
        return None
    if isinstance(value, int) and abs(value) < 10**EXCEL_DIGITS:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, date) and value.year >= EXCEL_FIRST_YEAR and getattr(value, "tzinfo", None) is None:
        return value
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # openpyxl would take "=1+1" for a formula, and "#N/A" for an error.
    return cell


def _excel_text(value: Any) -> str:
    return _NEEDS_EXCEL_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", _text(value))


def _check_excel_limits(row_number: int, cells: list[Any]) -> None:
    cure = "Name a file that ends in .csv, .jsonl or .parquet."
    if row_number > EXCEL_ROWS or len(cells) > EXCEL_COLUMNS:
        raise UserError(f"An Excel sheet holds only {EXCEL_ROWS:,} rows and {EXCEL_COLUMNS:,} columns. {cure}")
    if any(len(_excel_text(cell)) > EXCEL_CELL_CHARS for cell in cells):
        raise UserError(f"Row {row_number:,} has a cell longer than Excel's {EXCEL_CELL_CHARS:,} characters. {cure}")


def _write_json_lines(file: BinaryIO, names: list[str], rows: Rows) -> None:
    for row in rows:
        file.write(_json({name: None if cell != cell else cell for name, cell in row.items()}).encode() + b"\n")


def _write_parquet(file: BinaryIO, names: list[str], rows: Rows) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table(_arrow_columns(names, rows)), file)


def _arrow_columns(names: list[str], rows: Rows) -> dict[str, "pa.Array"]:
    """Return the columns by name. All rows are held in memory, since only all of them tell a column's type."""
    held = list(rows)
    return {name: _arrow_column([row.get(name) for row in held]) for name in names}


def _arrow_column(cells: list[Any]) -> "pa.Array":
    """Return the cells as an array. A column that is empty, or of mixed types, becomes text."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        typed = pa.array(cells)
        parquet.write_table(pa.table({"trial": typed[:0]}), io.BytesIO())
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array([None if cell is None else _text(cell) for cell in cells])
    return typed.cast(pa.string()) if pa.types.is_null(typed.type) else typed


def _header_and_cells(names: list[str], rows: Rows) -> Iterable[list[Any]]:
    return chain([names], ([row.get(name) for name in names] for row in rows))


def _text(cell: Any) -> str:
    text = as_text(cell)
    return _json(cell) if text is None else text.encode(errors="backslashreplace").decode()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=as_text).encode(errors="backslashreplace").decode()


_WRITERS: dict[str, Callable[[BinaryIO, list[str], Rows], None]] = {
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_excel,
}
