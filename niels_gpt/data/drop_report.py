"""Reports the rows and files that were dropped on a source's way into its cache.

The report is a file of its own beside `meta.json`, whose bytes must not depend on the names of files.
"""

from collections import Counter
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from niels_gpt.common.storage import write_json
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.records import TableColumns
from niels_gpt.runtime.errors import read_json_object

DROP_REPORT_FILE = "left_out.json"
MAX_DROPPED_SHARE = 1 / 5

_LONGER_CONTEXT = "Raise sft.seq_len and model.max_seq_len, or shorten them."
# The cure for each reason, by how it begins. Duplicates, and what the user marked as bad, do not count.
_CURES = {
    "chats too long": _LONGER_CONTEXT,
    "exchanges too long": _LONGER_CONTEXT,
    "chats with tool calls": "Write them as OpenAI's tool_calls, with results in the role tool.",
    "chats with tools": "Give each tool a name, and each call a name and a JSON object of arguments.",
    "chats with a call": "`prepare` shows the first few: mend the calls or their schemas.",
    "chats with a tool's result": "Let one result follow each call, before the next answer.",
    "pairs too long": "Raise dpo.seq_len and model.max_seq_len, or shorten them.",
    "prompts too long": "Raise grpo.seq_len and model.max_seq_len, or shorten them.",
    "pairs whose answers do not follow": "Let both chats be the same up to their last answer.",
    "chats with an unknown role": "Call the roles system, user and assistant.",
    "chats with a system turn": "Move the system turn to the start of its chat.",
    "chats with content": "Remove images and other parts that are not text, or name the columns with --prompt-column.",
    "chats with a blank turn": "Fill them in, or check that the right columns are read.",
    "chats without an answer": "Add the answers. Where a row is one message, sort the rows by chat.",
    "chats with broken": "Export the data again as UTF-8.",
    "documents with broken": "Export the data again as UTF-8.",
    "documents and chats with a sentinel": "Remove the tokenizer's control tokens from the text.",
    "rows without": "Give all rows the same columns.",
    "messages in other languages": "Add those languages to the source's `languages`.",
    "scanned PDFs": "Run them through OCR.",
    "files that cannot be used": "`prepare` names each with its fault: mend them, or move them out of the folder.",
}


class DropReport(BaseModel):
    files: dict[str, list[str]] = {}  # by reason
    columns: TableColumns | None = None  # the columns that were read, for the model to remember
    extra_columns: list[str] | None = None  # the kinds of column that joined the prompts
    warning: str | None = None  # a sentence that follows the source's name, and names no file


def write_drop_report(folder: Path, corpus: Corpus, index: np.ndarray, unencoded: dict[str, int]) -> None:
    report = DropReport(
        files=corpus.dropped.files,
        columns=corpus.dropped.columns,
        extra_columns=corpus.dropped.extra_columns,
        warning=_warning(corpus, index, unencoded),
    )
    if report != DropReport():
        write_json(folder / DROP_REPORT_FILE, report.model_dump())
    else:
        (folder / DROP_REPORT_FILE).unlink(missing_ok=True)


def read_drop_report(folder: Path) -> DropReport:
    try:
        return DropReport(**read_json_object(folder / DROP_REPORT_FILE))
    except ValueError:  # there is no file if nothing was lost
        return DropReport()


def _warning(corpus: Corpus, index: np.ndarray, unencoded: dict[str, int]) -> str | None:
    """Return a warning with its cures if more than `MAX_DROPPED_SHARE` of the rows or tokens were dropped."""
    counts = Counter(corpus.dropped) + Counter(unencoded)
    lost = Counter({reason: count for reason, count in counts.items() if _cure(reason)})
    if not lost or not corpus.read_bytes:
        return None
    rows = lost.total() / (lost.total() + len(index) + counts["duplicates"])
    # Bytes stand for tokens, since what is lost in reading never meets the tokenizer.
    kept = corpus.read_bytes / (corpus.read_bytes + corpus.dropped.lost_bytes)
    if unencoded and (trained := corpus.trained_bytes()):
        kept *= int(index["bytes"].sum()) / trained
    if max(rows, 1 - kept) <= MAX_DROPPED_SHARE:
        return None
    share = f"{rows:.0%} of its rows" if rows >= 1 - kept else f"about {1 - kept:.0%} of its tokens"
    causes = (f"{count:,} {reason}. {_cure(reason)}" for reason, count in lost.most_common(3))
    return f"loses {share}: {' Also '.join(causes)}"


def _cure(reason: str) -> str | None:
    return next((cure for start, cure in _CURES.items() if reason.startswith(start)), None)
