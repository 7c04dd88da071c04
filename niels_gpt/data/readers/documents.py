"""PDF, Word, EPUB and HTML as plain text, and the sheets of an Excel workbook as CSV."""

import csv
import io
import posixpath
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from niels_gpt.data.readers.decoding import detect_encoding, joined, read_text
from niels_gpt.data.readers.input_file import InputFile, OtherKindError, reading
from niels_gpt.data.readers.walk import ZIP_MARKS, archive_members
from niels_gpt.data.sources.records import Dropped

# An atomic group, because Python before 3.11.5 mismatches a possessive one.
_PAGE = re.compile(rb"[^<\w]*+(?>(<(\?xml|!--)[^>]*>\s*+)*)<(!doctype html|html[\s>])", re.IGNORECASE)
_MAX_PADDED_COLUMNS = 256


def converted(file: InputFile, dropped: Dropped) -> list[InputFile] | None:
    """The text or the tables of a binary document, or None if the file is none."""
    members = archive_members(file) if file.head.startswith(ZIP_MARKS) else {}
    with reading(file.name), warnings.catch_warnings(action="ignore"):
        if file.head.startswith(b"%PDF-"):
            return [_as_file(file, _pdf_text(file, dropped))]
        if "META-INF/container.xml" in members:
            return [_as_file(file, joined(_epub_chapters(members), file.name, "\n\n"))]
        if members.keys().isdisjoint(("xl/workbook.xml", "word/document.xml", "word/document2.xml")):
            return None
        for member in members.values():  # the libraries unpack without a limit, and a member may understate its size
            member.open_seekable().close()
        if "xl/workbook.xml" in members:
            return _sheets(file)
        import mammoth

        with file.open() as stream:
            html = mammoth.convert_to_html(io.BytesIO(stream.read()), convert_image=lambda image: []).value
        return [_as_file(file, _html_text(html))]


def is_page(file: InputFile) -> bool:
    return file.suffix in (".html", ".htm", ".xhtml") or bool(_PAGE.match(file.head.replace(b"\0", b"")))  # UTF-16 too


def page_text(file: InputFile) -> InputFile:
    with reading(file.name):
        return _as_file(file, _html_text(read_text(file)))


def _as_file(file: InputFile, text: str) -> InputFile:
    data, relative = text.encode(errors="replace"), file.relative.with_suffix(".txt")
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
        is_inline = element.tag in ("td", "th") and element.find("p") is None
        element.tag = "span" if is_inline else "div"
        element.tail = " | " if is_inline and element.getnext() is not None else element.tail
    text = Inscriptis(page, ParserConfig(css=css_profiles.CSS_PROFILES["strict"])).get_text()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.split("\n"))).strip()


def _pdf_text(file: InputFile, dropped: Dropped) -> str:
    from pypdfium2 import PdfDocument

    with file.open_seekable() as stream:
        pages = (page.get_textpage().get_text_range().strip().replace("\f", "\n") for page in PdfDocument(stream))
        # PDFium marks a hyphen at which a word was broken across lines.
        texts = re.sub("[\x02\ufffe]", "", joined(pages, file.name, "\f")).split("\f")
    if not any(texts):
        raise OtherKindError(f"{file.name} is scanned: it holds no text. Run it through OCR first.", "scanned PDFs")
    dropped.update("PDF pages without text" for text in texts if not text)
    return "\n\n".join(filter(None, texts))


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


def _sheets(file: InputFile) -> list[InputFile]:
    """A workbook of several visible sheets is read like a folder of them."""
    from openpyxl import load_workbook

    folder, tables = tempfile.TemporaryDirectory(), []
    with file.open_seekable() as stream:
        sheets = load_workbook(stream, read_only=True, data_only=True).worksheets
        for number, sheet in enumerate(sheet for sheet in sheets if sheet.sheet_state == "visible"):
            width, size = min(sheet.max_column or 0, _MAX_PADDED_COLUMNS), 0
            sheet.reset_dimensions()  # some programs state them wrongly
            with Path(folder.name, str(number)).open("w", encoding="utf-8", errors="replace", newline="") as out:
                writer = csv.writer(out)
                for row in sheet.iter_rows():
                    size += writer.writerow([*map(_cell_text, row), *[""] * (width - len(row))] if row else [])
                    file.allowance.reach((file.stored, number), size)
            if size:
                tables.append((sheet.title, lambda name=str(number): Path(folder.name, name).open("rb")))  # noqa: SIM115
    table = replace(file, relative=file.relative.with_suffix(".sheet"), packed=False)
    named = file.named and len(tables) == 1
    return [replace(table, name=f"{file.name}, sheet {title}", named=named, stored=stored) for title, stored in tables]


def _cell_text(cell: Any) -> str:
    """As stored, but for percentages and leading zeros, without which a number means something else."""
    value, shown = cell.value, cell.number_format or ""
    if type(value) in (int, float) and re.fullmatch(r"00+|0(\.0+)?%", shown):
        return f"{value * 100:.12g}%" if "%" in shown else f"{value:0{len(shown)}.0f}"
    text = "" if value is None else str(value).replace("_x000D_", "\r")
    return text if isinstance(value, str) else text.removesuffix(" 00:00:00").removesuffix(".0")
