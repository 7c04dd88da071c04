"""Filling the template. It escapes every value, so text from a corpus or a model stays text."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from niels_gpt import __version__
from niels_gpt.common.console import printable
from niels_gpt.common.storage import write_bytes
from niels_gpt.config.stages import STAGES
from niels_gpt.reporting import findings, plots, tables
from niels_gpt.reporting.history import read_histories
from niels_gpt.runs import scores
from niels_gpt.runs.folder import Run

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"findings": findings, "plots": plots, "tables": tables, "scores": scores, "version": __version__}


def render_report(runs: list[Run], private_samples: bool = False) -> bytes:
    """Return the page about some runs or stages.

    The same logs give the same bytes. Pages get sent around, so samples that may recite notes must be asked for.
    """
    page = _TEMPLATES.get_template("page.html").render(
        all_histories=list(read_histories(runs)), all_stages=STAGES.values(), private_samples=private_samples
    )
    return printable(page).encode()


def write_report(runs: list[Run], out: Path) -> None:
    """Write a page that belongs to a run, and is replaced whenever the run changes."""
    write_bytes(out, render_report(runs))
