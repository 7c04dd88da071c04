"""Reads a stream, such as a hub data set, in parts and only as far as the budget needs.

The first part gives the tokenizer and the validation data. The stream's record holds a plan, `planned_tokens`, and
further parts are added until they reach it. A larger budget raises the plan. Each part follows from the parts before
it, and whichever process needs it first builds it, so the speed of reading never changes the order of the data.
"""

import hashlib
import math
import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from niels_gpt.common.console import log
from niels_gpt.common.storage import locked, write_json
from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.cache import META_FILE
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.mix import allot, resolve_weights
from niels_gpt.data.sources import BYTES_PER_TOKEN, is_streamed, published_bytes
from niels_gpt.data.stage_caches import StageCaches
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.runtime.errors import UserError, read_json_object

FIRST_PART_TOKENS = 2**27  # This is about a minute of reading, and several of training on 8 GPUs.
GROWTH = 3  # Each part is read from the stream's start. Tripling the limit keeps the extra work to a half.
MARGIN = 1.35  # Training may be faster than estimated, and some text is dropped.
DISK_BYTES_PER_TEXT_BYTE = 2.6  # The download, a copy while it is put in order, and the cache.


def is_stream(caches: StageCaches, name: str) -> bool:
    """Tell whether the budget decides how far this source is read."""
    source = caches.settings.stage(caches.stage).sources.get(name)
    return source is not None and is_streamed(name, source) and not source.max_tokens


def first_plans(
    caches: StageCaches, sources: dict[str, SourceSettings], others: dict[str, Corpus], budget: float
) -> dict[str, int]:
    """Return each stream's share of a budget of tokens. `others` are the remaining sources, already read."""
    options = caches.settings.stage(caches.stage)
    weights = {name: source.weight for name, source in sources.items() if name in options.sources}
    sizes = {name: others[name].read_bytes / BYTES_PER_TOKEN if name in others else budget for name in weights}
    shares = resolve_weights(weights, sizes)
    # A source that will run out counts for nothing, so that editing it does not change the streams' caches.
    lasting = math.fsum(
        share for name, share in shares.items() if sizes[name] >= budget * min(1, share / options.max_repeats)
    )
    plans = {name: math.ceil(budget * shares[name] / lasting) for name in weights if name not in others}
    _check_disk_space(caches, plans)
    return plans


def raise_plans(
    caches: StageCaches, tokenizer: TextTokenizer, data: StageData, names: list[str], step: int
) -> StageData:
    """Plan more of each named stream that the budget would otherwise repeat."""
    options, record = data.settings, data.record()
    unfinished = [name for name in data.train if data.sources[name].parts[-1].max_tokens]
    streams = [name for name in unfinished if name in names and is_stream(caches, name)]
    draws = min(filter(None, (options.steps and options.steps * options.batch_size, data.expected_draws)), default=None)
    needed = allot(draws or 0, data.shares, data.limits | dict.fromkeys(streams, sys.maxsize))
    drawn, plans = data.draws_before(step), {}
    for name in streams:
        entry, examples, size = data.sources[name], data.train[name], data.sizes[name]
        missing = needed[name] - max(drawn[name], examples.first_repeat) - (size - len(examples))
        if missing > 0 or not draws:
            # Reading stops only after a whole document, so it may have gone far beyond its limit.
            read = int(examples.index["bytes"].sum()) / BYTES_PER_TOKEN
            tokens = max(entry.planned_tokens or 0, entry.parts[-1].max_tokens or 0, read)
            record[name]["planned_tokens"] = plans[name] = math.ceil(tokens * (1 + MARGIN * max(0, missing) / size))
    if not plans:
        return data
    with locked(caches.folder, "data", wait=True):
        _check_disk_space(caches, plans)
    for name, count in drawn.items():
        record[name]["drawn"] = count  # Larger sources change the mix, which must go on from where it is.
    data = caches.opened(tokenizer, record)
    for name, plan in plans.items():
        limit = data.sources[name].parts[-1].max_tokens or 0
        if not draws or limit < FIRST_PART_TOKENS:  # Otherwise the next part is read during training.
            next_limit = min(plan, max(FIRST_PART_TOKENS, GROWTH * limit)) if draws else None
            data = _with_next_part(caches, tokenizer, data, name, next_limit, step)
    return data


def read_for_step(caches: StageCaches, tokenizer: TextTokenizer, data: StageData, step: int | None) -> StageData:
    """Return `data` with the parts that the step draws from or, without a step, with all that are planned."""
    while True:
        due = data.unread
        if step is not None:
            draws = data.draws_before(step + 1)
            due = [name for name in due if draws[name] > data.train[name].first_repeat]
        if not due:
            return data
        entry = data.sources[due[0]]
        limit = min(entry.planned_tokens or 0, GROWTH * (entry.parts[-1].max_tokens or 0))
        data = _with_next_part(caches, tokenizer, data, due[0], limit, step or 0)


def _with_next_part(
    caches: StageCaches, tokenizer: TextTokenizer, data: StageData, name: str, limit: int | None, step: int
) -> StageData:
    """Add what the stream holds between its last part and `limit`. A receipt tells other processes of its cache."""
    entry, record = data.sources[name], data.record()
    files = [file for path in map(Path, data.listed[name].path) for file in (path, *path.rglob("*"))]
    edited = max((file.stat().st_mtime_ns for file in files if file.exists()), default=0)
    key = hashlib.sha256(repr((entry.parts[-1].folder, limit, edited)).encode()).hexdigest()
    receipt = caches.folder / "cache" / f"{name}-after-{key[:12]}.json"
    # The part has its own lock, since whoever waits for the data folder's would also wait for the parts after it.
    with FileLock(receipt.with_suffix(".lock")):
        folder = receipt.exists() and read_json_object(receipt).get("folder", entry.parts[-1].folder)
        if not folder or not (receipt.parent / str(folder) / META_FILE).exists():
            with locked(caches.folder, "data", wait=True):
                write_json(receipt, caches.build_part(name, limit, entry.parts, tokenizer))
    if part := read_json_object(receipt):
        first_draw = max(entry.drawn, data.train[name].first_repeat)
        step = max([step, *(earlier.step for earlier in entry.extensions)])
        record[name]["extensions"].append(part | {"step": step, "first_draw": first_draw})
        log(f"Read on in source {name}, as far as the budget needs.")
    else:
        record[name]["planned_tokens"] = None  # The stream has ended.
    return caches.opened(tokenizer, record)


def _check_disk_space(caches: StageCaches, plans: dict[str, int]) -> None:
    """Refuse a download that cannot fit. A stream of unknown size may end long before its plan does."""
    needed = -sum(file.stat().st_size for file in caches.folder.rglob("*") if file.is_file())
    for name, tokens in plans.items():
        if text_bytes := published_bytes(name, caches.settings.stage(caches.stage).sources[name]):
            needed += round(min(tokens * BYTES_PER_TOKEN, text_bytes) * DISK_BYTES_PER_TEXT_BYTE)
    if (free := shutil.disk_usage(caches.folder).free) < needed:
        raise UserError(
            f"The text for this budget needs about {needed / 1e9:,.1f} GB more disk space in {caches.folder}, and "
            f"{free / 1e9:,.1f} GB are free. Free some space, give a --data-dir on a larger disk, or set "
            f"{caches.stage}.sources.{max(plans, key=plans.__getitem__)}.max_tokens."
        )


@contextmanager
def reading_ahead(caches: StageCaches, tokenizer: TextTokenizer, data: StageData) -> Iterator[None]:
    """Build the planned parts in another process. If that fails, training builds them and meets the error itself."""
    command, quiet = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as child:
        try:
            assert child.stdin
            with suppress(BrokenPipeError):
                pickle.dump((replace(caches), tokenizer, data.record()), child.stdin)
                child.stdin.flush()
            yield
        finally:
            child.kill()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # This returns when the parent's end of the pipe closes.
    os._exit(0)


if __name__ == "__main__":
    _caches, _tokenizer, _record = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    read_for_step(_caches, _tokenizer, _caches.opened(_tokenizer, _record), None)
