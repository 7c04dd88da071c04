"""Streams a hub data set to standard output. `hub.py` runs this file as a program, so it imports nothing of ours.

Its argument is a JSON object. Each line that it writes is a JSON object too: either {"error": ...}, or the heading of a
part, {"commit", "file", "row", "complete", "bytes"}, which is followed by that many bytes of JSON Lines.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import datasets
import huggingface_hub
from huggingface_hub import errors

CONNECT_SECONDS = 5
SILENCE_SECONDS = 30
BUSY_PAUSE_SECONDS = (1, 2, 4, 8)

_OUTPUT = sys.stdout.buffer


class Refusal(Exception):
    """A mistake in what was asked for, in words for the user."""


def send_parts(request: dict[str, Any]) -> None:
    # The hub library retries each request for half a minute, and `datasets` would repeat that twenty times.
    datasets.config.STREAMING_READ_MAX_RETRIES = datasets.config.STREAMING_OPEN_MAX_RETRIES = 2
    datasets.config.STREAMING_READ_RATE_LIMIT_RETRY_INTERVAL = 5
    datasets.config.USE_PARQUET_EXPORT = False
    huggingface_hub.get_session().timeout = SILENCE_SECONDS

    commit, splits = _open_when_free(request)
    if request["split"] not in splits:
        raise Refusal(f"it has no split {request['split']!r}. Set `split` to one of: {', '.join(splits)}")

    part = bytearray()
    position = {"commit": commit, "file": request["file"], "row": request["row"]}
    for position["file"], position["row"], row in _rows(splits[request["split"]], request["file"], request["row"]):
        part += json.dumps(row, ensure_ascii=False, default=_as_text).encode() + b"\n"
        if len(part) >= request["part_bytes"]:
            _send({**position, "complete": False, "bytes": len(part)}, part)
            part.clear()
    _send({**position, "complete": True, "bytes": len(part)}, part)


def _open_when_free(request: dict[str, Any]) -> tuple[str | None, Any]:
    """A busy hub is asked again. A failed connection is not, so that a missing network shows at once."""
    for pause in BUSY_PAUSE_SECONDS:
        try:
            return _open(request)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 429 and error.response.status_code < 500:
                raise
        time.sleep(pause)
    return _open(request)


def _open(request: dict[str, Any]) -> tuple[str | None, Any]:
    """The commit, and its splits as streams."""
    info = huggingface_hub.dataset_info(request["id"], revision=request["revision"] or "main", timeout=CONNECT_SECONDS)
    # Without the prefix, a local folder that is named like the data set would be read instead.
    path = f"hf://datasets/{info.id}"
    return info.sha, datasets.load_dataset(path, request["config"], revision=info.sha, streaming=True)


def _rows(split: Any, first_file: int, rows_read: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each row, after the number of its file and the count of that file's rows up to it."""
    media = (datasets.Image, datasets.Audio, datasets.Video, datasets.Pdf)
    if unwanted := [name for name, feature in (split.features or {}).items() if isinstance(feature, media)]:
        split = split.remove_columns(unwanted)
    for file in range(first_file, split.num_shards):
        rows = enumerate(split.shard(split.num_shards, file), start=1)
        for count, row in islice(rows, rows_read if file == first_file else 0, None):
            yield file, count, row


def _as_text(value: object) -> str | None:
    return None if isinstance(value, bytes) else str(value)


def _send(heading: dict[str, Any], body: bytes | bytearray = b"") -> None:
    _OUTPUT.write(json.dumps(heading).encode() + b"\n" + body)
    _OUTPUT.flush()


def explain(error: BaseException) -> str:
    """The cause and the cure, from the most telling of the errors that the libraries wrapped in one another."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, Refusal):
            return str(cause)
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
        if any(base.__name__ == "TransportError" for base in type(cause).__mro__):  # of httpx or httpx2, by version
            return f"the connection to {huggingface_hub.constants.ENDPOINT} failed ({cause}). Check the network"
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
        os._exit(0)  # a half-read Parquet stream can hang an ordinary exit; and a closed pipe needs no traceback
