"""Parquet and Arrow, a batch at a time."""

from collections.abc import Iterator
from typing import IO, Any

from niels_gpt.data.files.fields import Row, plain_names
from niels_gpt.data.files.walk import InputFile
from niels_gpt.runtime.errors import UserError

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"
_BATCH_ROWS = 128  # a row may be a whole book


def is_arrow(file: InputFile) -> bool:
    # The stream's mark alone is common in binary files. The length of its schema follows, a small multiple of 8.
    length = int.from_bytes(file.head[4:8], "little")
    is_stream = file.head.startswith(_ARROW_STREAM) and 0 < length < 2**24 and length % 8 == 0
    return is_stream or file.head.startswith((_PARQUET, _ARROW_FILE)) or file.suffix in (".parquet", ".arrow")


def arrow_rows(file: InputFile) -> Iterator[Row]:
    import pyarrow

    number = 0
    with file.open_seekable() as stream:
        try:
            for batch in _batches(file.head, stream):
                batch.validate(full=True)
                for values in batch.rename_columns(plain_names(batch.schema.names, file.name)).to_pylist():
                    number += 1
                    yield Row(values, f"{file.name}, row {number}")
        except UserError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{file.name} is not a whole Parquet or Arrow file ({cause}). Copy or download it again; "
                "in a Git clone, run `git lfs pull`."
            ) from None


def _batches(head: bytes, stream: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    if head.startswith(_ARROW_FILE):
        reader = ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    elif head.startswith(_ARROW_STREAM):
        batches = ipc.open_stream(stream)
    else:
        table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS)
