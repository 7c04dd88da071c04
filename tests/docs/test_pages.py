"""The manual's generated tables are current, and its links lead somewhere."""

import re
import runpy

import pytest
from helpers import ROOT
from markdown_it import MarkdownIt

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("*/README.md")]
PAGES = sorted(page for page in PAGES if page.name != "gpu-report.md" and page.parent.name[:6] != "bundle")


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """The ids that GitHub gives the page's headings."""
    found = tokens(page)
    titles = [found[place + 1].content for place, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    parts = [part for token in tokens(page) for part in token.children or []]
    links = [part.attrs.get("href") or part.attrs.get("src") for part in parts]
    for link in filter(None, links + re.findall(r'<img src="(.*?)"', page.read_text("utf-8"))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (target.exists() and (not anchor or anchor in anchors(target))):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `top`\n\n[a](#the-top) [b](#gone) ![c](gone.png)\n\n| x |\n| - |\n| [d](page.md#nor) |\n")
    assert list(broken_links(page)) == ["#gone", "gone.png", "page.md#nor"]


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)}" not in readme] == []


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("niels_gpt/**/*.py"), *ROOT.glob("configs/*"), *ROOT.glob("[be]*/*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_generated_tables_are_current():
    regenerated = runpy.run_path(str(ROOT / "docs/generate.py"))["regenerated"]
    for page in ROOT.glob("docs/*.md"):
        text = page.read_text("utf-8")
        assert text == regenerated(text), f"{page.name} is stale: run `make docs`"
