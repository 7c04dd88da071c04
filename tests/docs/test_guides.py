"""The commands and code of the README and the guides run as printed, in order, but with small budgets.

A block of `python` whose first line is a comment with a file's name is saved as that file, as a reader would.
"""

import io
import os
import pydoc_data.topics
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, command
from llama_cpp import serving
from markdown_it import MarkdownIt

pytestmark = [pytest.mark.guides, pytest.mark.download, pytest.mark.llama_cpp]

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
STEPS_PER_MINUTE, STEPS = 6, 4


def with_small_budget(args):
    """Minutes become steps, so that a larger budget stays larger and nothing is timed."""
    if "grpo" in args:  # its steps are much longer
        args = [*args, "--set", "grpo.batch_size=1", "--set", "grpo.max_new_tokens=8"]
    if "--time" in args:
        place = args.index("--time")
        minutes = int(args[place + 1][:-1]) / {"s": 60, "m": 1}[args[place + 1][-1]]
        return [*args[:place], "--steps", round(STEPS_PER_MINUTE * minutes), *args[place + 2 :]]
    return [*args, "--steps", STEPS]  # the last --steps counts


class Reader:
    """Follows one page, in the current folder."""

    def __init__(self, servers):
        self.servers, self.port, self.names = servers, None, {"__name__": "__main__"}

    def python(self, code):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, "utf-8")
        else:
            exec(re.sub(r"steps=\d+", f"steps={STEPS}", code), self.names)

    def sh(self, code):
        for line in code.replace("\\\n", "").splitlines():
            match shlex.split(line.replace("python -m niels_gpt.", "niels-gpt "), comments=True):
                case ["niels-gpt", name, *args]:  # in this process, which saves the imports
                    command(name, *(with_small_budget(args) if name == "fit" else args))
                case ["llama-server", "--model", file, *options]:  # on a free port, instead of the page's
                    self.port = self.servers.enter_context(serving(Path(file).parent, *options)).port
                case ["curl", *args]:
                    assert self.port, "the page has started no server"
                    args = [arg.replace("127.0.0.1:8080", f"127.0.0.1:{self.port}") for arg in args]
                    subprocess.run(["curl", "--fail", "--noproxy", "*", *args], check=True)
                case ["make", target]:  # CI has installed the project, and is running its tests
                    subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True)
                case ["pip", "install", "."]:  # .ci/compatibility runs this
                    pass
                case _:
                    subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A folder with the clone's examples, and stand-ins for the files that a reader brings."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    topics = sorted(pydoc_data.topics.topics.values())
    (tmp_path / "stories.txt").write_text("\n<|endoftext|>\n".join(topics[4:]), "utf-8")
    (tmp_path / "unseen.txt").write_text("\n<|endoftext|>\n".join(topics[:4]), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    monkeypatch.setattr("sys.path", [*sys.path])
    with ExitStack() as servers:
        yield Reader(servers)
    sys.modules.pop("inference", None)  # the next page has another bundle


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs_as_printed(reader, page):
    blocks = [token for token in MarkdownIt().parse(page.read_text("utf-8")) if token.info in ("sh", "python")]
    assert blocks
    for block in blocks:
        getattr(reader, block.info)(block.content)
