"""Converts PDF, Word, EPUB and HTML to plain text, and the tables of Word and Excel to CSV."""

import csv
import io
import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from niels_gpt.data.readers import fields
from niels_gpt.data.readers.decoding import detect_encoding, joined, read_text
from niels_gpt.data.readers.input_file import InputFile, reading
from niels_gpt.data.readers.pdf import pdf_text
from niels_gpt.data.readers.walk import ZIP_MARKS, archive_members
from niels_gpt.data.readers.word import Table, read_word
from niels_gpt.data.readers.workbooks import data_sheets
from niels_gpt.data.sources.records import Dropped

# An atomic group, because Python before 3.11.5 mismatches a possessive one.
_PAGE = re.compile(rb"[^<\w]*+(?>(<(\?xml|!--)[^>]*>\s*+)*)<(!doctype html|html[\s>])", re.IGNORECASE)


def converted(file: InputFile, dropped: Dropped, columns: Sequence[str], prose: bool) -> list[InputFile] | None:
    """Return the text or the tables of a binary document, or None if the file is no such document."""
    members = archive_members(file) if file.head.startswith(ZIP_MARKS) else {}
    with reading(file.name), warnings.catch_warnings(action="ignore"):
        if file.head.startswith(b"%PDF-"):
            return [_as_file(file, pdf_text(file, dropped))]
        if "META-INF/container.xml" in members:
            return [_as_file(file, joined(_epub_chapters(members), file.name, "\n\n"))]
        if members.keys().isdisjoint(("xl/workbook.xml", "word/document.xml", "word/document2.xml")):
            return None
        for member in members.values():  # the libraries unpack without a limit, and a member may understate its size
            member.open_seekable().close()
        if "xl/workbook.xml" in members:
            return data_sheets(file, columns, dropped)
        html, tables = read_word(members)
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
    with reading(file.name):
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
