"""Knows what `predict` adds to a table, so that its output can be corrected and then trained on as it is."""

import re
from collections.abc import Iterable, Iterator

from niels_gpt.data.readers.fields import Row

PREDICTION = "prediction"
PREDICTED = (PREDICTION, "confidence", "prediction_note")
# In a CSV file, such a cell gets an apostrophe in front, so that a spreadsheet does not run it.
FORMULA = re.compile(r"\s*(?![+-](\d[\d.,]*|\.\d+)([eE][+-]?\d+)?%?\s*\Z)[=+@-]")

_REMARK = re.compile(r"(earlier_)*(confidence|prediction[._].*)|(earlier_)+prediction")


def without_remarks(names: list[str]) -> list[str]:
    """Return a table's columns without those that only remark on a prediction, and are neither prompt nor answer."""
    return [name for name in names if not (PREDICTION in names and _REMARK.fullmatch(name))]


def without_apostrophes(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows of a CSV file that `predict` wrote, with cells such as "@ann thanks" as they were before."""
    for values, origin in rows:
        guarded = {name: cell for name, cell in values.items() if str(cell)[:1] == "'" and FORMULA.match(cell, 1)}
        yield Row(values | {name: cell[1:] for name, cell in guarded.items()}, origin)
