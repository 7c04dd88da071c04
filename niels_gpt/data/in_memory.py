"""Takes a list of dicts, a pandas DataFrame or a `datasets.Dataset` in the place of a path.

The rows are written to a JSON file that is named by its content, and are then read like any other file.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ParamSpec, TypeVar

from niels_gpt.common.storage import write_bytes
from niels_gpt.config.flags import SOURCE_FLAGS
from niels_gpt.data.readers.fields import as_text, holds_turns, plain_names
from niels_gpt.runtime.errors import UserError

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")

_CURES = {
    "Series": "Give a table, with .to_frame().",
    "DatasetDict": 'Give one of its splits, such as data["train"].',
    "IterableDataset": "Give the rows that you want of it, such as list(data.take(10_000)).",
}


@dataclass
class RowsFile(os.PathLike[str]):
    """The file that stands for rows in memory. It can be used as a path."""

    rows: Any
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)


def is_rows_file(path: str) -> bool:
    return bool(re.fullmatch(r"rows-[0-9a-f]{12}\.json", Path(path).name))


def is_data_frame(rows: Any) -> bool:
    return _is_instance(rows, "pandas", "DataFrame")


def _is_instance(value: Any, library: str, class_name: str) -> bool:
    """Check a type without importing its library, which whoever has such a value has done."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))


def accepts_rows(command: Callable[Keywords, Result]) -> Callable[Keywords, Result]:
    """Let a function take rows for its data. Their files last as long as the call."""

    @wraps(command)
    def with_files(*args: Any, **keywords: Any) -> Result:
        with TemporaryDirectory(prefix="niels-gpt-") as folder, rows_as_files(keywords, Path(folder)) as replaced:
            return command(*args, **replaced)

    return with_files


@contextmanager
def rows_as_files(keywords: dict[str, Any], folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the keywords with a `RowsFile` in `folder` for each table in memory."""
    labels: dict[str, str] = {}

    def as_paths(keyword: str, value: Any) -> Any:
        if value is None or isinstance(value, str | os.PathLike):
            return value
        if isinstance(value, Sequence | Set | Iterator):
            value = list(value)
            if not (value and (isinstance(value[0], Mapping) or holds_turns(value[0]))):
                return [as_paths(keyword, each) for each in value]  # These are several paths or tables.
        elif not (is_data_frame(value) or _is_instance(value, "datasets", "Dataset")):
            kind = type(value).__name__
            wanted = "a path, a list of dicts, a pandas DataFrame or a datasets.Dataset"
            raise UserError(f"{keyword}= takes {wanted}, and got {kind}. {_CURES.get(kind, '')}".strip())
        file = RowsFile(value, _write(records_of(value, label := f"{keyword}=<{type(value).__name__}>"), folder))
        labels[os.fspath(file)] = label
        return file

    try:
        yield keywords | {key: as_paths(key, keywords[key]) for key in (*SOURCE_FLAGS, "input") if key in keywords}
    except UserError as error:
        # An error names the rows as the user gave them, since their file is about to be deleted.
        for path, label in labels.items():
            if path in str(error):
                error.args = (re.sub(f"{re.escape(path)}(, line 1)?", label, str(error)),)
        raise


def _write(records: list[dict[str, Any]], folder: Path) -> Path:
    content = json.dumps(records).encode()
    path = folder / f"rows-{hashlib.sha256(content).hexdigest()[:12]}.json"
    folder.mkdir(parents=True, exist_ok=True)
    write_bytes(path, content)
    return path


def records_of(rows: Any, label: str) -> list[dict[str, Any]]:
    """Return the rows as dicts of JSON's types, all with the same keys. A DataFrame's index is no part of them."""
    if isinstance(rows, list):
        rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
        if not all(isinstance(row, Mapping) for row in rows):
            raise UserError(f"{label} mixes dicts with other items. Give a dict for each row.")
        names = dict.fromkeys(name for row in rows for name in row)
        columns = [(name, [row.get(name) for row in rows]) for name in names]
    elif is_data_frame(rows):
        columns = [(name, _as_printed(column.tolist(), column.dtype)) for name, column in rows.items()]
    else:
        columns = [(name, _of_feature(cells, rows.features.get(name))) for name, cells in rows[:].items()]
    if not (columns and len(rows)):
        raise UserError(f"{label} is empty. Give at least one row and one column.")
    keys = [str(name) for name, _ in columns]
    plain_names(keys, label)  # It refuses two columns of one name.
    return [dict(zip(keys, row, strict=True)) for row in zip(*(_column(cells) for _, cells in columns), strict=True)]


def _as_printed(cells: Any, dtype: Any) -> Any:
    """Give FP32 numbers their shortest digits, so that 4.1 does not become 4.099999904632568."""
    if str(dtype).lower() != "float32":
        return cells
    import numpy as np

    return [float(str(np.float32(cell))) if isinstance(cell, float) else cell for cell in cells]


def _of_feature(cells: Any, feature: Any) -> Any:
    """Return a Dataset's column. A `ClassLabel` gives its names, and has -1 for a row without a label."""
    if not _is_instance(feature, "datasets", "ClassLabel"):
        return _as_printed(cells, getattr(feature, "dtype", None))
    return list(map(dict(enumerate(feature.names)).get, _column(cells)))


def _column(cells: Collection[Any]) -> list[Any]:
    plain = [cell if type(cell) is str else _plain(cell) for cell in cells]
    # pandas turns whole numbers with gaps into floats.
    if None in plain and all(cell is None or (isinstance(cell, float) and cell.is_integer()) for cell in plain):
        return [None if cell is None else int(cell) for cell in plain]
    return plain


def _plain(cell: Any) -> Any:
    """Return a cell in JSON's types. Anything else, such as a date, becomes the text that a CSV file would hold."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell  # This unwraps numpy's and torch's arrays and numbers.
    if isinstance(cell, str | int):
        return cell
    if isinstance(cell, Mapping):
        return {str(key): _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple | Set):
        return list(map(_plain, sorted(cell, key=str) if isinstance(cell, Set) else cell))
    if cell is None or (cell == cell) is not True:  # NaN, NaT and pd.NA do not equal themselves.
        return None
    if isinstance(cell, float):
        return cell
    return re.sub(r" at 0x\w+>", ">", as_text(cell) or "")  # An object's address would make the same rows new data.
