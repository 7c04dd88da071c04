"""Lists the kinds of source, and tells what is known of a source before `read.py` reads it."""

import os
from dataclasses import dataclass, field

from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.config.stages import STAGES, UNITS, Content, StageName
from niels_gpt.runtime.errors import UserError

_CHAT_OPTIONS = ("prompt_columns", "answer_column", "system", "languages")

# Sources are read before there is a tokenizer. English takes about 4 bytes a token, so this errs towards enough.
BYTES_PER_TOKEN = 5

_READ_WHOLE = ("dolly", "oasst1")  # They are small, and a tree needs all its messages.
_COMMON_OPTIONS = ("kind", "weight", "max_tokens", "credit")
_HUB_OPTIONS = ("id", "config", "split", "revision")


@dataclass(frozen=True)
class Kind:
    contents: tuple[Content, ...]
    options: tuple[str, ...] = ("path", "encoding", "column", *_CHAT_OPTIONS)  # besides the hub's and the common ones
    id: str | None = None  # on the hub, where an empty one is for the user to give
    config: str | None = None
    credit: str | None = None
    text_bytes: dict[str | None, float] = field(default_factory=dict)  # rough, by config

    @property
    def on_hub(self) -> bool:
        return self.id is not None


KINDS = {
    "files": Kind(tuple(UNITS)),
    "hub": Kind(tuple(UNITS), id=""),
    "notes": Kind(("text",), ("path", "encoding")),
    "stdlib": Kind(
        ("text",),
        (),
        credit="Docstrings and help topics of Python's standard library, by Python's contributors (PSF-2.0)",
    ),
    "fineweb_edu": Kind(
        ("text",),
        id="HuggingFaceFW/fineweb-edu",
        config="sample-10BT",
        text_bytes={"sample-10BT": 4.6e10, "sample-100BT": 4.6e11, "sample-350BT": 1.6e12},
        credit="FineWeb-Edu, by Lozhkov, Ben Allal, von Werra and Wolf (Hugging Face, 2024), from the web pages of "
        "Common Crawl (ODC-By 1.0 and Common Crawl's terms)",
    ),
    "wikitext": Kind(
        ("text",),
        id="Salesforce/wikitext",
        config="wikitext-103-raw-v1",
        text_bytes={"wikitext-103-raw-v1": 5.4e8, "wikitext-2-raw-v1": 1.1e7},
        credit="WikiText, by Merity, Xiong, Bradbury and Socher (Salesforce, 2016), from articles by Wikipedia's "
        "editors (CC BY-SA 3.0)",
    ),
    "tinystories": Kind(
        ("text",),
        id="roneneldan/TinyStories",
        text_bytes={None: 1.9e9},
        credit="TinyStories, model-written, by Eldan and Li (Microsoft Research, 2023) (CDLA-Sharing-1.0)",
    ),
    "gutenberg": Kind(
        ("text",),
        id="common-pile/project_gutenberg",
        credit="Books from Project Gutenberg, by their authors and translators, transcribed by its volunteers "
        "(public domain in the USA)",
    ),
    "primer": Kind(
        ("chat",), (), credit="The niels-gpt primer: short model-written dialogues that ship with niels-gpt"
    ),
    "dolly": Kind(
        ("chat",),
        id="databricks/databricks-dolly-15k",
        credit="databricks-dolly-15k, by Databricks' employees (2023), with passages by Wikipedia's editors "
        "(CC BY-SA 3.0)",
    ),
    "oasst1": Kind(
        ("chat",),
        id="OpenAssistant/oasst1",
        credit="OASST1, written and ranked by OpenAssistant's volunteers; Köpf et al. (LAION, 2023) (Apache-2.0)",
    ),
    "smoltalk": Kind(
        ("chat",),
        id="HuggingFaceTB/smol-smoltalk",
        credit="Smol-SmolTalk, mostly model-written, by Ben Allal et al. (Hugging Face, 2024) (Apache-2.0)",
    ),
}


def kind_of(name: str, source: SourceSettings) -> str:
    return source.kind or (name if name in KINDS else "hub" if source.id else "files")


def active_sources(settings: Settings, stage: StageName) -> dict[str, SourceSettings]:
    """Check and return the training and validation sources, except those of weight 0 and notes without a path."""
    options = settings.stage(stage)
    training = {
        name: source
        for name, source in options.sources.items()
        if source.weight != 0 and (source.path or not is_notes(name, source))
    }
    if not training:
        raise UserError(f"The {stage} stage has no data. Give it --{STAGES[stage].content} PATH.")
    sources = training | {name: source for name, source in options.val_sources.items() if source.weight != 0}
    for name, source in sources.items():
        check_source(name, source, STAGES[stage].content)
    return sources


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
    taken -= set(_CHAT_OPTIONS if content == "text" else ())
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


def is_streamed(name: str, source: SourceSettings) -> bool:
    """Tell whether this source may be far larger than a run needs."""
    return KINDS[kind_of(name, source)].on_hub and kind_of(name, source) not in _READ_WHOLE


def published_bytes(name: str, source: SourceSettings) -> float | None:
    """Return roughly how much text a download would bring, if that is known."""
    kind = KINDS[kind_of(name, source)]
    if source.path or source.id not in (None, kind.id) or source.split not in (None, "train"):
        return None
    return kind.text_bytes.get(source.config or kind.config)


def credit_of(name: str, source: SourceSettings) -> str | None:
    """Return the source's line for the model card. A user's own files have none."""
    kind = KINDS[kind_of(name, source)]
    if source.credit:
        return source.credit
    if source.id and source.id != kind.id:
        return f"{source.id}, from the Hugging Face hub (its card there names its makers and its licence)"
    return kind.credit


def is_notes(name: str, source: SourceSettings) -> bool:
    return kind_of(name, source) == "notes"


def is_private(name: str, source: SourceSettings) -> bool:
    """Tell whether a model that read this source may give away something of the user's."""
    return is_notes(name, source) or credit_of(name, source) is None
