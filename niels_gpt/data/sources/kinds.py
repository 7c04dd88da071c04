"""What is known of each kind of source before any of it is read."""

from dataclasses import dataclass, field

from niels_gpt.config.settings import SourceSettings
from niels_gpt.config.stages import Content

CHAT_OPTIONS = ("prompt_columns", "answer_column", "system", "languages")


@dataclass(frozen=True)
class Kind:
    contents: tuple[Content, ...]
    options: tuple[str, ...] = ("path", "encoding", "column", *CHAT_OPTIONS)  # besides the hub's and the common ones
    id: str | None = None  # on the hub, where an empty one is for the user to give
    config: str | None = None
    credit: str | None = None
    text_bytes: dict[str | None, float] = field(default_factory=dict)  # rough, by config

    @property
    def on_hub(self) -> bool:
        return self.id is not None


KINDS = {
    "files": Kind(("text", "chat", "preferences")),
    "hub": Kind(("text", "chat", "preferences"), id=""),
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
