"""Reads Roam exports and Obsidian vaults: a document for each page, with its markup reduced to text."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from niels_gpt.config.settings import SourceSettings
from niels_gpt.data.readers.fields import Row
from niels_gpt.data.readers.files import data_files, read_each, read_rows
from niels_gpt.data.readers.input_file import InputFile, OtherKindError, read_text, with_lf
from niels_gpt.data.readers.texts import as_documents
from niels_gpt.data.records import Dropped, Record, describe
from niels_gpt.runtime.errors import UserError

MAX_INDENT = 16  # deeper blocks are kept, at this depth

_MARKDOWN = {".md", ".markdown", ".txt"}
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(?=\n*[^\s:][^:\n]*:|---)(?:.*\n){0,1000}?(?:---|\.\.\.)[ \t]*(?:\n|\Z)")
_PROPERTY = re.compile(r"^(?!cssclass)([^\s:#-][^:\n]*):(?: *[|>][+-]?$)?(.*(?:\n[ \t-].*)*)", re.MULTILINE)
_LIST_MARK = re.compile(r"^\s*(?:[-*>]|\d+\.) ")
_FORMATS = "Notes are Markdown files, or a JSON export of Roam. Give other text with --text."

MAX_REFERENCE_DEPTH = 8
MAX_REFERENCES = 10_000  # followed for one note
MAX_QUOTED_CHARS = 2**20  # that references may add to one note
MAX_LINK_DEPTH = 8

_VERBATIM = re.compile(
    r"(?<!`)(`{3,}+)(?s:.*?)(?:\1|\Z)|^ *(~{3,}+)(?s:.*?)(?:\2|\Z)|(?<!`)(`{1,2})(?!`)(?:(?!\n\n)(?s:.)){1,2000}?\3"
    r"|\$\$(?s:.){1,5000}?\$\$|\$[^\s$\d][^$\n]{0,200}(?<! )\$",
    re.MULTILINE,
)
_PLACEHOLDER = re.compile(r"\0(\d+)\0")
_COMMENT = re.compile(r"%%.{0,20000}?%%|<!--(?:(?!<!--).){0,20000}?-->|<%(?:(?!<%).){0,5000}?%>", re.DOTALL)
_REFERENCE = re.compile(r"\(\((?P<uid>[\w-]{1,64})\)\)|!?\[\[(?P<page>[^\[\]|#\n]{0,500})#(?P<anchor>\^[\w-]+)\]\]")
BLOCK_ANCHOR = re.compile(r"(?:^| )(\^[A-Za-z0-9-]{3,})$", re.MULTILINE)
_TARGET = r"\((?:[^()\n]|\({1,2}[^()\n]{0,500}\){1,2}){0,2000}\)"
_BEFORE_REFERENCES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r"\{\{(?:\[\[)?TODO(?:\]\])?\}\}", "[ ]"),
        (r"\{\{(?:\[\[)?DONE(?:\]\])?\}\}", "[x]"),
        (r"\{\{(?:\[\[)?embed[\w-]*(?:\]\])?: *+([^{}\n]{0,500})\}\}", r"\1"),
        (r"\{\{(?:\[\[)?(?:or|calc|=)(?:\]\])?: *+([^{}|\n]{0,500}?) {0,20}+(?:\|[^{}\n]{0,500})?\}\}", r"\1"),
        # Other components are buttons, players and queries.
        (r"\{\{(?:\[\[)?[A-Za-z][\w/ -]{1,40}(?:\]\])?(?::[^\n]{0,2000}?)?\}\}(?!\})", ""),
        (r"!\[\[[^\[\]\n]{1,500}\.(?!md\b)[a-z][a-z0-9]{1,5}(?:[#|][^\[\]\n]{0,500})?\]\]", ""),  # attachments
        (rf"!\[[^\[\]\n]{{0,500}}\]{_TARGET}", ""),
        (rf"(?<!\[)\[((?:[^\[\]\n]|\[\[[^\[\]\n]{{1,500}}\]\]){{0,500}})\]{_TARGET}", r"\1"),
        (r"(?<!\S)#\.[\w-]+|#?\[\[\.[a-z-]+\]\]", ""),  # tags that only style a block
        (r"^(> ?)\[![\w-]+\][+-]? ?", r"\1"),  # callouts
        (r"\^\^(.{1,2000}?)\^\^|(?<![\w=])==(?=[^\s=])(.{1,2000}?)==(?![\w=])", r"\1\2"),
        (r"(?<=[\w\]*])::(?= |$)", ":"),
        (BLOCK_ANCHOR.pattern, ""),
    ]
]
_PAGE_LINK = re.compile(r"[#!]?\[\[([^\[\]\n]{1,500})\]\]")
_EMPTY_LINE = re.compile(r"^[ \t]*+(?:[-*>]|#+|- \[[ x]\])[ \t]*(?:\n|\Z)", re.MULTILINE)


class _Block(NamedTuple):
    id: str
    depth: int
    text: str


class _Page(NamedTuple):
    body: str | list[_Block]
    origin: str
    title: str = ""  # Markdown has none: a file's name is not its content
    file_name: str = ""  # by which Obsidian links to it


def read_notes(source: SourceSettings, dropped: Dropped) -> Iterator[Record]:
    files = data_files(source.path, dropped, source.encoding, convert=False)
    pages = list(read_each(files, lambda file: _pages(file, dropped), dropped))
    if not pages:
        raise UserError(f"There are no notes in {', '.join(source.path)} ({describe(dropped)}). {_FORMATS}")
    blocks = _blocks_by_id(pages)
    for page in pages:
        markup = Markup(blocks, dropped, page.file_name)
        body = markup.to_text(page.body) if isinstance(page.body, str) else _outline(page.body, markup)
        if any(re.search(r"\w", line) and not re.match(r"#+ ", line) for line in body.split("\n")):
            text = f"{markup.to_text(page.title)}\n\n{body}".lstrip("\n")
            yield from as_documents([(text, page.origin)], dropped)
        else:
            dropped.leave_out(page.origin, "notes without text")


def _pages(file: InputFile, dropped: Dropped) -> Iterator[_Page]:
    if file.suffix in _MARKDOWN:
        text = read_text(file)
        front_matter = found[0] if (found := _FRONT_MATTER.match(text)) else ""
        if "excalidraw-plugin:" in front_matter:
            raise OtherKindError(f"{file.name} is a drawing. {_FORMATS}", "drawings")
        body = "".join(_properties(front_matter)) + "\n" + text.removeprefix(front_matter)
        yield _Page(body, file.name, file_name=file.relative.name)
    elif _is_roam_export(file):
        yield from map(_roam_page, read_rows(file, dropped) or ())
    else:
        raise OtherKindError(f"{file.name} holds no notes. {_FORMATS}", "files that are not notes")


def _properties(front_matter: str) -> Iterator[str]:
    """Yield lines of `name: values`. A template's `{{date}}` is no YAML, so a parser would refuse many a vault."""
    for name, written in _PROPERTY.findall(front_matter.rstrip().removesuffix("---")):
        written = re.sub(r"\{\{[^{}\n]*\}\}|<%.{0,200}?%>", "", written).strip()
        is_inline_list = re.fullmatch(r"\[(?!\[).*\]", written)
        items = written[1:-1].split(",") if is_inline_list else re.split(r"(?:^|\n[ \t]*)- ", written)
        values = (re.sub(r"""^(["'])(.*)\1$""", r"\2", " ".join(item.split())) for item in items)
        if listed := ", ".join(value for value in values if value not in ("", "-", "[[]]")):
            yield f"{name}: {listed}\n"


def _is_roam_export(file: InputFile) -> bool:
    if file.suffix not in (".json", ".jsonl") and not file.named:
        return False
    return any(
        isinstance(values, dict) and "title" in values and not values.keys().isdisjoint(("children", "uid"))
        for values, _ in read_rows(file, Dropped()) or ()
    )


def _roam_page(row: Row) -> _Page:
    blocks = []
    pending = [(child, 0) for child in reversed(_children(row.values, row.origin))]
    while pending:
        block, depth = pending.pop()
        blocks.append(_Block(str(block.get("uid", "")), depth, with_lf(str(block.get("string") or ""))))
        pending += [(child, depth + 1) for child in reversed(_children(block, row.origin))]
    return _Page(blocks, row.origin, with_lf(str(row.values.get("title") or "")))


def _children(parent: Any, origin: str) -> list[dict[str, Any]]:
    children = (parent.get("children") or []) if isinstance(parent, dict) else None
    if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        raise UserError(f"{origin} is not a page of Roam, with a list of blocks as its `children`. Export it again.")
    if all(isinstance(child.get("order"), int) for child in children):
        return sorted(children, key=lambda child: child["order"])
    return children


def _blocks_by_id(pages: list[_Page]) -> dict[str, str]:
    blocks: list[tuple[str, str]] = []
    for page in pages:
        if isinstance(page.body, str):
            for anchor, text in _anchored_blocks(page.body):
                blocks += [(anchor_id(page.file_name, anchor), text), (anchor, text)]
        else:
            blocks += [(block.id, block.text) for block in page.body if block.id]
    return dict(sorted(blocks))  # where an id is used twice, the order of the files does not decide


def _anchored_blocks(markdown: str) -> Iterator[tuple[str, str]]:
    """Yield each `^id` with its block. Obsidian puts it at the block's end, or on a line after it."""
    previous = ""
    for line in filter(str.strip, markdown.split("\n")):
        if anchor := BLOCK_ANCHOR.search(line):
            yield anchor[1], _LIST_MARK.sub("", line[: anchor.start()] or previous)
        previous = line


def anchor_id(page: str, anchor: str) -> str:
    """Return an id for an Obsidian anchor, which is unique only within its page."""
    return page.strip().rpartition("/")[2].lower().removesuffix(".md") + anchor


class Markup:
    """Cleans the text of one note. `blocks` holds the text of every block that can be referred to, by its id."""

    def __init__(self, blocks: Mapping[str, str], dropped: Dropped, page: str = "") -> None:
        self._blocks = blocks
        self._page = page
        self._dropped = dropped
        self._verbatim: list[str] = []
        self._references = 0
        self._quoted_chars = 0

    def to_text(self, markup: str, block_id: str = "") -> str:
        text = self._reduce(markup, (block_id,))
        text = re.sub(r"(?<=\S) {2,}", " ", _EMPTY_LINE.sub("", text))
        text = re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n"))).strip()
        return _PLACEHOLDER.sub(lambda found: self._verbatim[int(found[1])], text)

    def _reduce(self, text: str, quoting: tuple[str, ...]) -> str:
        text = _COMMENT.sub("", _VERBATIM.sub(self._set_aside, text.replace("\0", "")))
        for pattern, replacement in _BEFORE_REFERENCES:
            text = pattern.sub(replacement, text)
        text = _REFERENCE.sub(lambda found: self._quote(found, quoting), text)
        for _ in range(MAX_LINK_DEPTH):
            text, links = _PAGE_LINK.subn(_link_text, text)
            if not links:
                break
        return text

    def _set_aside(self, found: re.Match[str]) -> str:
        self._verbatim.append(found[0])
        return f"\0{len(self._verbatim) - 1}\0"

    def _anchored(self, page: str, anchor: str) -> str:
        """Return the id of a linked block. Its anchor alone still finds it after its file was renamed."""
        return anchor_id(page, anchor) if anchor_id(page, anchor) in self._blocks else anchor

    def _quote(self, found: re.Match[str], quoting: tuple[str, ...]) -> str:
        block_id = found["uid"] or self._anchored(found["page"] or self._page, found["anchor"])
        if block_id not in self._blocks:
            # Roam's ids are nine random characters; double brackets around a word are an aside.
            if found["uid"] and (len(block_id) != 9 or re.fullmatch(r"[A-Z]?[a-z]+", block_id)):
                return found[0]
            self._dropped["references to missing blocks"] += 1
            return ""
        if block_id in quoting:
            self._dropped["circular block references"] += 1
            return ""
        self._references += 1
        self._quoted_chars += len(self._blocks[block_id])
        if (
            len(quoting) > MAX_REFERENCE_DEPTH
            or self._references > MAX_REFERENCES
            or self._quoted_chars > MAX_QUOTED_CHARS
        ):
            self._dropped["block references past the limits"] += 1
            return ""
        return self._reduce(self._blocks[block_id], (*quoting, block_id)).strip()


def _link_text(found: re.Match[str]) -> str:
    """Return the text that `[[page]]`, `[[page#heading]]` or `[[page|shown text]]` shows."""
    return re.sub(r"#(?=\w)", " > ", found[1].rpartition("|")[2].lstrip("#"))


def _outline(blocks: list[_Block], markup: Markup) -> str:
    """Lay out blocks as nested bullets, as in Roam's own Markdown."""
    lines = []
    parents: list[int] = []  # the depths of the blocks above that have text
    for block in blocks:
        while parents and parents[-1] >= block.depth:
            parents.pop()
        if text := markup.to_text(block.text, block.id):
            lines.append(f"{'    ' * min(len(parents), MAX_INDENT)}- {text}")
            parents.append(block.depth)
    return "\n".join(lines)
