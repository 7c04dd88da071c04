"""Converts HTML, EPUB, PDF and Word to plain text, and the tables of Word and Excel to CSV."""

import csv
import io
import posixpath
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from niels_gpt.data.readers import fields
from niels_gpt.data.readers.input_file import (
    MAX_ROW_CHARS,
    ZIP_MARKS,
    InputFile,
    OtherKindError,
    archive_members,
    detect_encoding,
    explaining_damage,
    joined,
    read_text,
)
from niels_gpt.data.readers.workbooks import data_sheets
from niels_gpt.data.records import Dropped
from niels_gpt.runtime.errors import UserError

# An atomic group, because Python before 3.11.5 mismatches a possessive one.
_PAGE = re.compile(rb"[^<\w]*+(?>(<(\?xml|!--)[^>]*>\s*+)*)<(!doctype html|html[\s>])", re.IGNORECASE)

# These are fractions of a page's height. Some layouts have wide margins, in which only the outermost line is a head.
_MARGIN, _WIDE_MARGIN, _SAME_HEIGHT = 0.08, 0.2, 0.005
_PAGES_APART = (-2, -1, 1, 2)  # Left and right pages may have different heads.
_NUMBER = re.compile(r"\d{1,9}")

Table = list[list[str]]

_MAX_COLUMNS = 63  # Word allows no more.
_HIDDEN_RUNS = (
    "//*[local-name()='r'][*[local-name()='rPr']/*[local-name()='vanish'][not(@*[.='0' or .='false' or .='off'])]]"
)


def converted(file: InputFile, dropped: Dropped, columns: Sequence[str], prose: bool) -> list[InputFile] | None:
    """Return the text or the tables of a binary document, or None if the file is no such document."""
    members = archive_members(file) if file.head.startswith(ZIP_MARKS) else {}
    with explaining_damage(file.name), warnings.catch_warnings(action="ignore"):
        if file.head.startswith(b"%PDF-"):
            return [_as_file(file, _pdf_text(file, dropped))]
        if "META-INF/container.xml" in members:
            return [_as_file(file, joined(_epub_chapters(members), file.name, "\n\n"))]
        if members.keys().isdisjoint(("xl/workbook.xml", "word/document.xml", "word/document2.xml")):
            return None
        for member in members.values():  # the libraries unpack without a limit, and a member may understate its size
            member.open_seekable().close()
        if "xl/workbook.xml" in members:
            return data_sheets(file, columns, dropped)
        html, tables = _read_word(members)
        chat_tables = [] if prose else _chat_tables(file, tables, columns, dropped)
        return chat_tables or [_as_file(file, _html_text(html))]


def _chat_tables(file: InputFile, tables: list[Table], columns: Sequence[str], dropped: Dropped) -> list[InputFile]:
    """Return, as CSV, the tables whose header has a question and an answer, or the `columns` that the user named."""
    found, others = [], []
    for number, rows in enumerate(tables, 1):
        name = f"{file.name}, table {number}"
        headers = [set(map(fields.plain_name, row)) for row in rows[:2]]  # A title may come first.
        if any(
            fields.has_chat(names) or (columns and names >= set(map(fields.plain_name, columns))) for names in headers
        ):
            csv.writer(text := io.StringIO()).writerows(rows)
            found.append(replace(_as_file(file, text.getvalue(), ".sheet"), name=name))
        else:
            others.append(name)
    for name in others if found else ():
        dropped.leave_out(name, "tables with other columns")
    return found


def is_page(file: InputFile) -> bool:
    return file.suffix in (".html", ".htm", ".xhtml") or bool(_PAGE.match(file.head.replace(b"\0", b"")))  # UTF-16 too


def page_text(file: InputFile) -> InputFile:
    with explaining_damage(file.name):
        return _as_file(file, _html_text(read_text(file)))


def _as_file(file: InputFile, text: str, suffix: str = ".txt") -> InputFile:
    data, relative = text.encode(errors="replace"), file.relative.with_suffix(suffix)
    return replace(file, relative=relative, stored=lambda: io.BytesIO(data), packed=False, encoding="utf-8")


def _html_text(html: str) -> str:
    from inscriptis import Inscriptis, css_profiles
    from inscriptis.model.config import ParserConfig
    from lxml.html import HTMLParser, document_fromstring

    # Otherwise the parser drops all that follows an end tag of the page, or 256 tags that were never closed.
    html = re.sub(r"(?i)</(body|html)\s*>", "", html) + "<p>"
    page = document_fromstring(html.encode(errors="replace"), HTMLParser(encoding="utf-8", huge_tree=True))
    for element in page.xpath("//nav | //noscript | //template | //svg | //select | //body//*[@hidden]"):
        element.drop_tree()
    for element in list(page.iter("table", "tr", "td", "th")):  # side by side, the lines of two cells would be mixed
        paragraphs = element.findall("p")
        is_inline = element.tag in ("td", "th") and len(paragraphs) <= 1
        if is_inline and paragraphs and len(element.getparent()) > 1:
            paragraphs[0].tag = "span"
        element.tag = "span" if is_inline else "div"
        element.tail = " | " if is_inline and element.getnext() is not None else element.tail
    text = Inscriptis(page, ParserConfig(css=css_profiles.CSS_PROFILES["strict"])).get_text()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n"))).strip()


def _epub_chapters(members: dict[str, InputFile]) -> Iterator[str]:
    def parsed(path: str) -> Any:
        return ElementTree.fromstring(read_text(members[path]))

    package_path = parsed("META-INF/container.xml").find(".//{*}rootfile").get("full-path")
    package = parsed(package_path)
    links = {item.get("id"): item.get("href") for item in package.iterfind(".//{*}item")}
    for item in package.iterfind(".//{*}itemref"):
        link = unquote(links[item.get("idref")])
        chapter = members[posixpath.normpath(posixpath.join(posixpath.dirname(package_path), link))]
        html = read_text(replace(chapter, encoding=detect_encoding(chapter, None) or "utf-8"))
        # In XHTML an element may close itself. An HTML parser would take all that follows for its content.
        if text := _html_text(re.sub(r"<(title|script|style)\b[^<>]*/>", "", html)):
            yield text


class _Line(NamedTuple):
    text: str
    in_margin: bool


def _pdf_text(file: InputFile, dropped: Dropped) -> str:
    pages, texts = list(_pdf_pages(file)), []
    margins = {number: [line.text for line in lines if line.in_margin] for number, lines in enumerate(pages)}

    def is_running_head(line: _Line, number: int) -> bool:
        nearby = ((other, apart) for apart in _PAGES_APART for other in margins.get(number + apart, ()))
        return line.in_margin and any(_is_same_head(line.text, other, apart) for other, apart in nearby)

    for number, lines in enumerate(pages):
        body = [line for line in lines if not is_running_head(line, number)] or lines
        if len(body) < len(lines):
            dropped["running heads and page numbers of PDFs"] += len(lines) - len(body)
        # PDFium marks a hyphen at which a word was broken across lines.
        texts.append(re.sub("[\x02\ufffe]", "", "\n".join(line.text for line in body)).replace("\f", "\n").strip())
    if not any(texts):
        raise OtherKindError(f"{file.name} is scanned: it holds no text. Run it through OCR first.", "scanned PDFs")
    dropped.update("PDF pages without text" for text in texts if not text)
    return "\n\n".join(filter(None, texts))


def _is_same_head(line: str, other: str, pages_apart: int) -> bool:
    """Tell whether two lines are the same, but for a number that counts the pages."""
    if _NUMBER.split(line.strip()) != _NUMBER.split(other.strip()):
        return False
    numbers = zip(_NUMBER.findall(line), _NUMBER.findall(other), strict=True)
    return all(int(there) - int(here) in (0, pages_apart) for here, there in numbers)


def _pdf_pages(file: InputFile) -> Iterator[list[_Line]]:
    from pypdfium2 import PdfDocument

    size = 0
    with file.open_seekable() as stream:
        for page in PdfDocument(stream):
            lines = _pdf_lines(page)
            if (size := size + sum(len(line.text) for line in lines)) > MAX_ROW_CHARS:
                raise UserError(f"{file.name} is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it.")
            yield lines


def _pdf_lines(page: Any) -> list[_Line]:
    from pypdfium2.raw import FPDFText_GetCharIndexFromTextIndex

    text_page, (_, bottom, _, top) = page.get_textpage(), page.get_bbox()
    texts, heights, offset = text_page.get_text_range().split("\r\n"), {}, 0
    for number, text in enumerate(texts):
        if text.strip() and (first := FPDFText_GetCharIndexFromTextIndex(text_page, offset)) >= 0:
            _, low, _, high = text_page.get_charbox(first, loose=True)
            heights[number] = ((low + high) / 2 - bottom) / ((top - bottom) or 1)
        offset += len(text.encode("utf-16-le", "replace")) // 2 + len("\r\n")  # PDFium counts UTF-16 units.
    lower = max(_MARGIN, min(_WIDE_MARGIN, min(heights.values(), default=0) + _SAME_HEIGHT))
    upper = min(1 - _MARGIN, max(1 - _WIDE_MARGIN, max(heights.values(), default=1) - _SAME_HEIGHT))
    return [_Line(text, not lower < heights.get(number, 0.5) < upper) for number, text in enumerate(texts)]


def _read_word(members: dict[str, InputFile]) -> tuple[str, list[Table]]:
    """Return the document as HTML in which each row of a table is one line, and the cells of those tables."""
    import mammoth
    from lxml import html

    converted = mammoth.convert_to_html(_without_hidden_text(members), convert_image=lambda image: []).value
    page = html.document_fromstring(f"<body>{converted}</body>", html.HTMLParser(huge_tree=True))
    tables = []
    # A table that holds another, or has only one column, is a frame around ordinary text.
    for table in page.xpath("//table[not(.//table)][.//tr[count(*) > 1]]"):
        tables.append(rows := _word_table_rows(table))
        table.clear(keep_tail=True)
        table.tag = "pre"
        table.text = "\n" + "\n".join(" ".join(" | ".join(row).split()) for row in rows) + "\n\n"
    return html.tostring(page, encoding="unicode"), tables


def _word_table_rows(table: Any) -> Table:
    """Return the text of each cell. A cell that is merged over several rows gives its text to each."""
    grid: list[dict[int, str]] = [{} for _ in table.iter("tr")]
    for number, row in enumerate(table.iter("tr")):
        column = 0
        for cell in row:
            while column in grid[number]:
                column += 1
            for block in cell.iter("p", "br", "li", "h1", "h2", "h3", "h4", "h5", "h6"):
                block.text = "\n" + (block.text or "")
            texts = [cell.text_content().strip()] + [""] * (min(int(cell.get("colspan", 1)), _MAX_COLUMNS) - 1)
            for covered in grid[number : number + int(cell.get("rowspan", 1))]:
                covered.update(enumerate(texts, column))
    return [[row.get(column, "") for column in range(max(row, default=-1) + 1)] for row in grid]


def _without_hidden_text(members: dict[str, InputFile]) -> io.BytesIO:
    """Return a copy of the document without the text that Word hides, which mammoth would show."""
    from lxml import etree

    with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
        for path, member in members.items():
            with member.open() as stream:
                data = stream.read()
            if path.endswith(".xml") and b"vanish" in data:
                root = etree.fromstring(data, etree.XMLParser(resolve_entities=False))
                for run in root.xpath(_HIDDEN_RUNS):
                    run.getparent().remove(run)
                data = etree.tostring(root)
            archive.writestr(path, data)
    return copy
