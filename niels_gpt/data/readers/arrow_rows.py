"""Reads the rows of Parquet and Arrow files, a batch at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from niels_gpt.data.readers.fields import Row, plain_names
from niels_gpt.data.readers.input_file import InputFile, explaining_damage

# A stream's mark alone is common in binary files. The length of its schema follows, which is small.
MARK = re.compile(rb"PAR1\x15|ARROW1\0\0|\xff{4}(?!\0\0\0)[^\xff]..\0", re.DOTALL)
_BATCH_ROWS = 128  # a row may be a whole book
_VALUE_BYTES = 8  # what a value counts for even if it is null
_JSON_TYPE = "arrow.json"


def arrow_rows(file: InputFile) -> Iterator[Row]:
    number = size = 0
    with explaining_damage(file.name), file.open_seekable() as stream:
        for batch in _batches(file, stream):
            size += max(batch.num_rows * _VALUE_BYTES, sum(map(_unpacked_bytes, batch.columns)))
            file.unpack_limit.reach((file.stored, "rows"), size)
            batch.validate(full=True)
            names = plain_names(batch.schema.names, file.name)
            batch = batch if file.verbatim else batch.rename_columns(names)
            with_json = {field.name: field.type for field in batch.schema if _JSON_TYPE in str(field.type)}
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for values in batch.slice(start, _BATCH_ROWS).to_pylist():
                    values |= {name: _with_json_parsed(values[name], kind) for name, kind in with_json.items()}
                    yield Row(values, f"{file.name}, row {(number := number + 1)}")


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Parse values of Arrow's JSON type, which `datasets` uses where the fields differ between rows."""
    if getattr(kind, "extension_name", None) == _JSON_TYPE and isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    elif isinstance(value, dict):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in kind}
    elif isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return value


def _unpacked_bytes(column: Any) -> int:
    """Estimate a column's size once each row has its own copy of the values that it shares with others."""
    values = getattr(column, "dictionary", column)
    return len(column) * values.get_total_buffer_size() // max(1, len(values))


def _batches(file: InputFile, stream: IO[bytes]) -> Iterator[Any]:
    reader = _open(file, stream)
    if file.head.startswith(b"ARROW1"):
        return map(reader.get_batch, range(reader.num_record_batches))
    if not file.head.startswith(b"PAR1"):
        return reader
    groups = [reader.metadata.row_group(number) for number in range(reader.num_row_groups)]
    # Not by column: on a damaged file, asking for a column's metadata ends the process.
    claimed = sum(max(group.total_byte_size, group.num_rows * _VALUE_BYTES) for group in groups)
    file.unpack_limit.reach((file.stored, "rows"), claimed)
    # Every row may repeat one value that is nearly as large as its whole group.
    largest = max([1, *(group.total_byte_size for group in groups)])
    return reader.iter_batches(min(_BATCH_ROWS, max(1, file.unpack_limit.max_bytes // largest)), use_threads=False)


def whole_table(file: InputFile) -> Any:
    """Return the file as one Arrow table, with its types."""
    with file.open_seekable() as stream:
        reader = _open(file, stream)
        return reader.read(use_threads=False) if file.head.startswith(b"PAR1") else reader.read_all()


def _open(file: InputFile, stream: IO[bytes]) -> Any:
    from pyarrow import ipc, parquet

    if file.head.startswith(b"PAR1"):
        return parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    return ipc.open_file(stream) if file.head.startswith(b"ARROW1") else ipc.open_stream(stream)
