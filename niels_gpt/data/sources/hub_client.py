"""Streams a hub data set to standard output. `hub.py` runs this file as a program, so it imports nothing of ours.

Its argument is a JSON object. Each line that it writes is a JSON object too: either {"error"}, or a part,
{"commit", "file", "row", "complete", "rows"}, whose rows are one text of JSON Lines.
"""

import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from typing import Any

import datasets
import pyarrow.parquet as pq
from datasets.table import table_cast
from datasets.utils.file_utils import xopen
from huggingface_hub import constants, dataset_info, errors, get_session, hf_hub_url, set_client_factory
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

CONNECT_SECONDS = 5
SILENCE_SECONDS = 3 * constants.HF_HUB_DOWNLOAD_TIMEOUT  # 30 by default: a long listing is slow to begin
MAX_PAUSE_SECONDS = 8

ReadFile = Callable[[int], Iterator[dict[str, Any]]]  # It yields a file's rows, after skipping so many.


class MissingDataError(Exception):
    """The data set exists, but lacks what was asked for."""


def send_parts(request: dict[str, Any]) -> None:
    # The hub library retries each request for half a minute, and `datasets` would repeat that twenty times.
    datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 2
    datasets.config.STREAMING_READ_RATE_LIMIT_RETRY_INTERVAL = 5
    datasets.config.USE_PARQUET_EXPORT = False
    usual = get_session()  # which is thrown away after a connection error, with all that was set on it
    hooks = {"request": [*usual.event_hooks["request"], _set_timeout]}
    set_client_factory(lambda: type(usual)(event_hooks=hooks, follow_redirects=True, timeout=None))

    commit, files = _open(request)
    part, position = bytearray(), {"commit": commit, "file": request["file"], "row": request["row"]}
    for file in range(request["file"], len(files)):
        skip = request["row"] if file == request["file"] else 0
        for count, row in enumerate(files[file](skip), start=skip + 1):
            position |= {"file": file, "row": count}
            part += json.dumps(row, ensure_ascii=False, default=_as_text).encode() + b"\n"
            if len(part) >= request["part_bytes"]:
                _send({**position, "complete": False, "rows": part.decode()})
                part.clear()
    _send({**position, "complete": True, "rows": part.decode()})


def _set_timeout(request: Any) -> None:
    """Set the time-out on each request, since the library overrides the client's own when it lists files."""
    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: seconds or SILENCE_SECONDS for phase, seconds in limits.items()}


def _open(request: dict[str, Any], pause: int = 1) -> tuple[str | None, list[ReadFile]]:
    """Return the commit and its files. A busy hub is asked again, but a missing network shows at once."""
    try:
        info = dataset_info(request["id"], revision=request["revision"] or "main", timeout=CONNECT_SECONDS)
        return info.sha, _matching_files(info, request["files"]) if request["files"] else _split_files(info, request)
    except errors.HfHubHTTPError as error:
        if pause > MAX_PAUSE_SECONDS or (error.response.status_code != 429 and error.response.status_code < 500):
            raise
    time.sleep(pause)
    return _open(request, 2 * pause)


def _split_files(info: Any, request: dict[str, Any]) -> list[ReadFile]:
    """Return the files of a config's split, as `datasets` finds them."""
    # Without the prefix, a local folder that is named like the data set would be read instead.
    builder = datasets.load_dataset_builder(f"hf://datasets/{info.id}", request["config"], revision=info.sha)
    splits = builder.as_streaming_dataset()
    if request["split"] not in splits:
        raise MissingDataError(f"it has no split {request['split']!r}. Set `split` to one of: {', '.join(splits)}")
    split = splits[request["split"]]
    media = (datasets.Image, datasets.Audio, datasets.Video, datasets.Pdf)
    if unwanted := [name for name, feature in (split.features or {}).items() if isinstance(feature, media)]:
        split = split.remove_columns(unwanted)

    def rows(file: int, skip: int) -> Iterator[dict[str, Any]]:
        if builder.name == "parquet" and not builder.config.filters:
            url = builder.config.data_files[request["split"]][file]
            return _parquet_rows(url, split.features, skip, read_ahead=4 * request["part_bytes"])
        return islice(split.shard(split.num_shards, file), skip, None)

    return [partial(rows, file) for file in range(split.num_shards)]


def _matching_files(info: Any, pattern: str) -> list[ReadFile]:
    """Return small Parquet files by their paths. `datasets` would call the hub's API for each of their folders."""

    def rows(path: str, skip: int) -> Iterator[dict[str, Any]]:
        url = hf_hub_url(info.id, path, repo_type="dataset", revision=info.sha)
        hf_raise_for_status(response := http_backoff("GET", url, headers=build_hf_headers()))
        yield from pq.ParquetFile(io.BytesIO(response.content)).read(use_threads=False).slice(skip).to_pylist()

    if not (paths := sorted(file.rfilename for file in info.siblings if fnmatchcase(file.rfilename, pattern))):
        raise MissingDataError(f"it has no files named {pattern}")
    return [partial(rows, path) for path in paths]


def _parquet_rows(url: str, features: datasets.Features, skip: int, read_ahead: int) -> Iterator[dict[str, Any]]:
    """Read a row group at a time. `datasets` would fetch the groups that it skips, and up to 1 GiB ahead."""
    with xopen(url, "rb", block_size=read_ahead) as remote, pq.ParquetFile(remote, pre_buffer=False) as file:
        for group in range(file.num_row_groups):
            size = file.metadata.row_group(group).num_rows
            if skip < size:
                table = file.read_row_group(group, columns=list(features), use_threads=False).slice(skip)
                for batch in table_cast(table, features.arrow_schema).to_batches(1000):
                    yield from map(features.decode_example, batch.to_pylist())
            skip = max(0, skip - size)


def _as_text(value: object) -> str | None:
    return None if isinstance(value, bytes) else str(value)


def _send(message: dict[str, Any]) -> None:
    print(json.dumps(message), file=sys.__stdout__, flush=True)


def explain(error: BaseException) -> str:
    """Return the cause and the cure, from the most telling of the errors that are wrapped in one another."""
    if isinstance(error, MissingDataError):
        return str(error)
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError) or "is a gated dataset" in str(cause):
            return "it is gated. Accept its terms on its page of the hub, and log in with `hf auth login`"
        if isinstance(cause, errors.RevisionNotFoundError):
            return "the hub has no such revision of it. Check `revision`"
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return "the hub has no such data set. Check its `id`, or log in with `hf auth login` if it is private"
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE forbids the network. Unset it"
        if status == 429:
            return "the hub limits our requests (HTTP 429). Wait a few minutes, or log in with `hf auth login`"
        if status is not None and status >= 500:
            return f"the hub is failing (HTTP {status}). Try again later"
        if any(base.__name__ == "TransportError" for base in type(cause).__mro__):  # httpx's or httpx2's
            return f"the connection to {constants.ENDPOINT} failed ({cause}). Check the network"
    summary = str(error).strip().split("\nExample of usage")[0].replace("\n", " ")[:1000].rstrip(".")
    if "config" in summary.lower() and isinstance(error, ValueError):
        return f"{summary}. Set `config` to one of them"
    return f"{type(error).__name__}: {summary}"


if __name__ == "__main__":
    sys.stdout = sys.stderr  # a library's print must not land among the rows
    try:
        send_parts(json.loads(sys.argv[1]))
    except Exception as error:
        _send({"error": explain(error)})
    finally:
        os._exit(0)  # a closed pipe needs no traceback
