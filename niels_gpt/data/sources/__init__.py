"""Where text and chats come from: files, named data sets, and what ships with Python and with this package."""

import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from niels_gpt.config.settings import SourceSettings
from niels_gpt.config.stages import Content
from niels_gpt.data.sources.kinds import CHAT_OPTIONS, KINDS, kind_of
from niels_gpt.data.sources.records import Dropped, Record
from niels_gpt.runtime.errors import UserError

# Sources are read before there is a tokenizer. English takes about 4 bytes a token, so this errs towards enough.
BYTES_PER_TOKEN = 5

_READ_WHOLE = ("dolly", "oasst1")  # they are small, and a tree needs all its messages
_COMMON_OPTIONS = ("kind", "weight", "max_tokens", "credit")
_HUB_OPTIONS = ("id", "config", "split", "revision")


def check_source(name: str, source: SourceSettings, content: Content) -> None:
    """Refuse a source that cannot be read as it is set up, without reading it."""
    kind_name = kind_of(name, source)
    kind = KINDS[kind_name]
    if content not in kind.contents:
        fitting = ", ".join(other for other in KINDS if content in KINDS[other].contents)
        raise UserError(
            f"Source {name} is of kind {kind_name}, which does not hold {'chats' if content == 'chat' else content}. "
            f"Move it to the other stage, or set its `kind` to one of {fitting}."
        )
    _check_options(name, source, kind_name, content)
    if not source.path and "path" in kind.options and not (source.id or kind.id):
        named = ", ".join(other for other in KINDS if content in KINDS[other].contents and KINDS[other].credit)
        raise UserError(
            f"Source {name} needs a `path`, or the `id` of a hub data set."
            + f" These need neither: {named}." * bool(named)
        )
    for path in source.path:
        if not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111 (pathlib raises on odd paths)
            raise UserError(f"Source {name}: {path} does not exist. Give the path of a file or a folder.")


def _check_options(name: str, source: SourceSettings, kind_name: str, content: Content) -> None:
    kind = KINDS[kind_name]
    taken = {*_COMMON_OPTIONS, *kind.options, *(_HUB_OPTIONS if kind.on_hub else ())}
    taken -= set(CHAT_OPTIONS if content == "text" else ())
    for option in source.model_dump(exclude_defaults=True):
        if option not in taken:
            cure = "set its `kind` to files" if option == "path" else "choose another `kind`"
            raise UserError(
                f"Source {name} is of kind {kind_name}, which has no use for `{option}`. Remove it, or {cure}."
            )
        # `id` may stay beside a local copy: it says where the copy is from.
        if source.path and option in _HUB_OPTIONS[1:]:
            raise UserError(
                f"Source {name} has a `path`, and a local copy is read whole, so `{option}` would have no effect. "
                f"Set `{option}` to null, and let the path name only the files that you want."
            )


def read_source(
    name: str, source: SourceSettings, content: Content, downloads: Path, dropped: Dropped
) -> Generator[Record, None, None]:
    """The source's records, up to the one that reaches `max_tokens`. What the hub sends is kept under `downloads`."""
    from niels_gpt.data.sources.reading import read_records  # the file readers import this package

    size, system = 0, (source.system or "").strip()
    setting = ".sources.NAME.", f".sources.{name}."  # the readers do not know their source when they suggest a setting
    try:
        with closing(read_records(name, source, content, downloads, dropped)) as records:
            for record in records:
                if system and isinstance(record.content, list) and record.content[0]["role"] != "system":
                    record.content.insert(0, {"role": "system", "content": system})
                yield record
                if source.max_tokens and (size := size + record.utf8_size()) >= source.max_tokens * BYTES_PER_TOKEN:
                    return
    except UserError as error:
        raise UserError(str(error).replace(*setting)) from None
    finally:
        dropped.files |= {reason: [file.replace(*setting) for file in files] for reason, files in dropped.files.items()}


def is_streamed(name: str, source: SourceSettings) -> bool:
    """Whether this source may be far larger than a run needs."""
    return KINDS[kind_of(name, source)].on_hub and kind_of(name, source) not in _READ_WHOLE


def published_bytes(name: str, source: SourceSettings) -> float | None:
    """Roughly how much text a download would bring, if that is known."""
    kind = KINDS[kind_of(name, source)]
    if source.path or source.id not in (None, kind.id) or source.split not in (None, "train"):
        return None
    return kind.text_bytes.get(source.config or kind.config)


def credit_of(name: str, source: SourceSettings) -> str | None:
    """A line for the model card. A user's own files have none."""
    kind = KINDS[kind_of(name, source)]
    if source.credit:
        return source.credit
    if source.id and source.id != kind.id:
        return f"{source.id}, from the Hugging Face hub (its card there names its makers and its licence)"
    return kind.credit


def is_notes(name: str, source: SourceSettings) -> bool:
    return kind_of(name, source) == "notes"


def is_private(name: str, source: SourceSettings) -> bool:
    """Whether a model that read this source may give away something of the user's. A credit says that it is public."""
    return is_notes(name, source) or credit_of(name, source) is None
