"""Knows what `predict` adds to a table, so that its output can be corrected and then trained on as it is."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from niels_gpt.data.readers.fields import Row, parsed_object

PREDICTION = "prediction"
PREDICTED = (PREDICTION, "confidence", "prediction_note")
CHECKSUM = "prediction_checksum"  # It tells whether a user corrected `prediction` itself, or the columns of its fields.
# In a CSV file, such a cell gets an apostrophe in front, so that a spreadsheet does not run it.
FORMULA = re.compile(r"\s*(?![+-](\d[\d.,]*|\.\d+)([eE][+-]?\d+)?%?\s*\Z)[=+@-]")

_REMARK = re.compile(r"(earlier_)*(confidence(\..*)?|prediction[._].*)|(earlier_)+prediction")


def field_cells(fields: Sequence[str], text: str | None, confidence: Mapping[str, float]) -> dict[str, Any]:
    """Return the cells that take an answer apart. They are empty for one that is missing or was cut off."""
    values, cells = parsed_object(text), {}
    for name in fields:
        cells[f"{PREDICTION}.{name}"] = values.get(name)
        cells[f"confidence.{name}"] = round(confidence[name], 6) if values else None
    return cells | {CHECKSUM: checksum(text or "")}


def checksum(text: str) -> str:
    """Return a checksum that survives a spreadsheet, which may change line ends, and would round a number."""
    return f"x{zlib.crc32(''.join(text.splitlines()).encode(errors='replace')):08x}"


def without_remarks(names: list[str]) -> list[str]:
    """Return a table's columns without those that only remark on a prediction, and are neither prompt nor answer."""
    return [name for name in names if not (PREDICTION in names and _REMARK.fullmatch(name))]


def without_apostrophes(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows of a CSV file that `predict` wrote, with cells such as "@ann thanks" as they were before."""
    for values, origin in rows:
        guarded = {name: cell for name, cell in values.items() if str(cell)[:1] == "'" and FORMULA.match(cell, 1)}
        yield Row(values | {name: cell[1:] for name, cell in guarded.items()}, origin)
