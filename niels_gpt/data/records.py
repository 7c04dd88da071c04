"""Defines what every source yields: its records, and a count of what it left out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from typing_extensions import TypedDict  # pydantic refuses the standard one before Python 3.12

from niels_gpt.runtime.chat_format import Message

MAX_DOCUMENT_CHARS = 2**21
MASKED = {"train": "no"}  # the further entry of an answer that is only context
NAMES_SHOWN = 5


class TableColumns(TypedDict):
    """The columns that a model's prompts and answers came from, which it remembers for later tables."""

    prompt_columns: list[str]
    answer_column: str | list[str]  # several make one JSON object


class Dropped(Counter[str]):
    """Counts what was left out, by a short reason such as "binary files", and notes how the rest was understood.

    Only the counts go into a run's records. File names are for the terminal and for the cache's folder.
    """

    def __init__(self, counts: Mapping[str, int] | None = None) -> None:
        super().__init__(counts)
        self.files: dict[str, list[str]] = defaultdict(list)  # by reason
        self.understood: dict[str, list[str]] = defaultdict(list)  # files, by their columns or their encoding
        self.columns: TableColumns | None = None  # of the first table that was not read by the usual names
        self.extra_columns: list[str] | None = None  # the kinds that joined a table's prompts, such as "system"
        self.lost_bytes = 0  # of the chats and the faulty files among what was left out

    def __add__(self, other: Counter[str]) -> "Dropped":  # type: ignore[override]
        return Dropped(super().__add__(other))

    def leave_out(self, name: str, reason: str) -> None:
        self[reason] += 1
        self.files[reason].append(name)

    def note_columns(self, file_name: str, names: list[str], uses: dict[str, list[str]]) -> None:
        """Note what each of a table's columns is used for."""
        found = {use: list(dict.fromkeys(name for name in group if name in names)) for use, group in uses.items()}
        found["unused"] = [name for name in names if not any(name in group for group in found.values())]
        columns = "; ".join(f"{use}: {listed(group)}" for use, group in found.items() if group)
        self.understood[f"columns {columns}"].append(file_name)

    def understood_lines(self) -> list[str]:
        return [f"{what} [{_first_few(files)}]" for what, files in self.understood.items()][: 2 * NAMES_SHOWN]


class Record(NamedTuple):
    """A document or a chat.

    A document is not blank and has LF line ends. A chat is an optional system turn, then alternating user and
    assistant turns that end in assistant, none of them blank. The results of calls take the place of a user turn, and
    the first user turn has any `tools`. A preference pair is the chosen chat, whose last answer has the `rejected` one.
    The last answer to a prompt of GRPO has its `row`, and may be blank. None holds a lone surrogate.
    """

    content: str | list[Message]
    origin: str  # for messages only, such as "chats.jsonl, line 12"
    alternatives: Sequence[str] = ()  # to a chat's last answer, which are as right

    def utf8_size(self) -> int:
        texts = [self.content] if isinstance(self.content, str) else [turn["content"] for turn in self.content]
        return sum(len(text.encode()) for text in texts)


def cut_into_blocks(chunks: Iterable[str], size: int = MAX_DOCUMENT_CHARS) -> Iterator[str]:
    """Cut a text into blocks of at most `size` characters, which do not depend on how it was chunked.

    A cut falls after a paragraph if one ends in the block's second half, else after a line, else after a word.
    """
    held: list[str] = []
    length = 0
    for chunk in chunks:
        held.append(chunk)
        if (length := length + len(chunk)) <= size:
            continue
        text, start = "".join(held), 0
        while len(text) - start > size:
            marks = ((text.rfind(mark, start + size // 2, start + size), mark) for mark in ("\n\n", "\n", " "))
            end = next((at + len(mark) for at, mark in marks if at >= 0), start + size)
            yield text[start:end]
            start = end
        held, length = [text[start:]], len(text) - start
    if length:
        yield "".join(held)


def describe(dropped: Dropped) -> str:
    """Return the counts as a line of text, with the first few of the files that they stand for."""
    parts = (
        f"{reason}: {count:,}" + (f" [{_first_few(dropped.files[reason])}]" if reason in dropped.files else "")
        for reason, count in dropped.most_common()
    )
    return "; ".join(parts) or "it is empty"


def listed(names: Iterable[str]) -> str:
    """Quote column names for a message. They are cut short, since without a header they are whole texts."""
    shown = [repr(name if len(name) <= 40 else name[:40] + "...") for name in names]
    return ", ".join(shown[:20] + ["..."] * (len(shown) > 20)) or "none"


def _first_few(names: list[str]) -> str:
    rest = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


class Credit(TypedDict):
    """A source's line in the model card, and whether its text is the user's own."""

    credit: str | None
    private: bool
