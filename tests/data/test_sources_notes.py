import json
import re
import shutil

import pytest
from helpers import Dropped, Markup, UserError
from test_sources import read

from niels_gpt.data.sources.notes import MAX_QUOTED_CHARS


def block(text, *children, uid=""):
    return {"string": text, "uid": uid, "children": list(children)}


def read_graph(folder, pages, dropped=None):
    (folder / "graph.json").write_text(json.dumps([{"title": title, "children": c} for title, c in pages.items()]))
    return read("notes", folder / "graph.json", dropped=dropped)


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("[[A]], #[[b c]], [[d|e]], [[f#g]], [[h [[i]]]] and #j", "A, b c, e, f > g, h i and #j"),
        ("[a](https://x.org/a_(b)), [b]([[page]]), [c](((abcDEF123))), [`d`](x)", "a, b, c, `d`"),
        ("a ![alt](x.png) ![[x.pdf#page=2]] {{[[video]]: https://x.org}} b", "a b"),
        ("{{[[TODO]]}} ^^a^^ ==b== %%hidden%% #.rm-g {{[[query]]: {and: [[x]] }}}", "[ ] a b"),
        ("Author:: Ada ^a1b2c3", "Author: Ada"),
        ("- a\n    - {{[[table]]}}\n    - b", "- a\n    - b"),
        ("> [!note] Mind\n> this", "> Mind\n> this"),
    ],
)
def test_markup_becomes_its_text(markup, text):
    assert Markup({}, Dropped()).to_text(markup) == text


@pytest.mark.parametrize(
    "text",
    [
        "`x[[0]]` and ``a ` [[b]]``",
        "```r\nx[[1]]   <- f((abcDEF123))\n\n\n\n-\n```",
        "$\\frac{{ab}}{c}$ and $$x^^2^^$$ cost $5",
        "An ((aside)), ((something)), std::vector, a == b == c and [1] (x)",
    ],
)
def test_code_and_plain_text_are_left_alone(text):
    assert Markup({}, Dropped()).to_text(text) == text


def test_roam_keeps_its_outline_and_resolves_references(tmp_path):
    pages = {
        "First": [
            block("a", block("b ((uidOfTea1))", block("c")), block("{{table}}", block("d"))),
            block("e ((gone_12AB))"),
        ],
        "Empty": [],
        "Second": [block("[[tea]]", uid="uidOfTea1"), block("{{[[embed]]: ((uidOfTea1))}}")],
    }
    dropped = Dropped()
    assert read_graph(tmp_path, pages, dropped) == [
        "First\n\n- a\n    - b tea\n        - c\n    - d\n- e",
        "Second\n\n- tea\n- tea",
    ]
    assert dropped == {"notes without text": 1, "references to missing blocks": 1}


def test_cycles_end(tmp_path):
    dropped = Dropped()
    assert read_graph(tmp_path, {"P": [block("a ((B))", uid="A"), block("b ((A))", uid="B")]}, dropped) == [
        "P\n\n- a b\n- b a"
    ]
    assert dropped == {"circular block references": 2}


def test_references_that_multiply_are_bounded(tmp_path):
    blocks = [block(f"word (({number + 1})) " * 50, uid=str(number)) for number in range(20)]
    dropped = Dropped()
    [page] = read_graph(tmp_path, {"P": blocks}, dropped)
    assert len(page) < 2 * MAX_QUOTED_CHARS and dropped["block references past the limits"]


def test_a_vault_zipped_or_not(tmp_path):
    vault = tmp_path / "vault"
    (vault / ".obsidian").mkdir(parents=True)
    (vault / "a.md").write_text("---\ntags: [x]\n---\nShe said: ![[b#^quote1]]\n")
    (vault / "b.md").write_bytes("\ufeff- Tea is good. ^quote1\r\n".encode())
    (vault / "c.md").write_text("---\ndate: {{date}}\n---\n## Notes\n\n![[Daily.base]]")
    (vault / "d.md").write_text("---\n\nexcalidraw-plugin: parsed\n\n---\nA drawing's data")
    (vault / "e.json").write_text('{"theme": "dark"}')
    for path in (vault, shutil.make_archive(tmp_path / "export", "zip", vault)):
        dropped = Dropped()
        assert read("notes", path, dropped=dropped) == ["tags: x\n\nShe said: Tea is good.", "- Tea is good."]
        assert {"drawings", "files that are not notes", "notes without text"} <= dropped.keys()


def test_properties_are_text(tmp_path):
    (tmp_path / "a.md").write_text(
        '---\nmaker: "[[Lind & Co]]"\ngenre:\n  - "[[Open world]]"\n  - Puzzle\nyear: 2017\nrating:\ntopics: []\n---'
    )
    assert read("notes", tmp_path) == ["maker: Lind & Co\ngenre: Open world, Puzzle\nyear: 2017"]


def test_an_anchor_belongs_to_its_page(tmp_path):
    (tmp_path / "Tea.md").write_text("Green. ^summary\n\nSee [[#^summary]]")
    (tmp_path / "Wine.md").write_text("Red. ^summary\n\nDry. ^taste")
    (tmp_path / "all.md").write_text("![[drinks/tea#^summary]] ![[Wine.md#^summary]] ![[Renamed#^taste]]")
    assert read("notes", tmp_path) == ["Green.\n\nSee Green.", "Red.\n\nDry.", "Green. Red. Dry."]


@pytest.mark.parametrize(
    ("content", "message"), [('{"a": 1}', "holds no notes"), ('[{"title": "a", "children": ["b"]}]', "not a page")]
)
def test_other_json_is_refused(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read("notes", tmp_path / "a.json")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("folder", "passage"),
    [
        ("roam_json", "we might write\n                    - [ ] Have a meeting with John Smith about Roam Research"),
        ("roam_markdown", "How to build a table in Roam Research - Roam Tips and Hacks"),
        ("obsidian_vault", "- Discussed the book Out of Control on the topic of Emergence"),
    ],
)
def test_real_notes_keep_no_markup(shared_data, folder, passage):
    pages = read("notes", shared_data / "notes" / folder)
    assert any(passage in page for page in pages)
    for page in pages:
        assert not re.search(r"\[\[|\{\{|\]\(|firebasestorage", re.sub(r"(?s)```.*?```|`[^`]+`", "", page))
