"""Reads a stage's sources, and tells whether they have changed."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from niels_gpt.common.console import log, progress
from niels_gpt.config.settings import Settings, SourceSettings
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.data.corpus import Corpus
from niels_gpt.data.sources import check_source, is_notes, is_streamed, read_source
from niels_gpt.data.sources.records import Dropped, Record, describe
from niels_gpt.data.split import SPLITTERS
from niels_gpt.runtime.errors import UserError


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


@dataclass
class Reader:
    """Reads the sources of one stage, by way of temporary files in the data folder."""

    stage: StageName
    settings: Settings
    folder: Path

    def read(self, name: str, source: SourceSettings, fingerprint: str = "", cut: bool = True) -> Corpus:
        """Read a source. With a `fingerprint`, long documents are cut by the version of the split that gave it."""
        options, dropped = self.settings.stage(self.stage), Dropped()
        records = read_source(name, source, STAGES[self.stage].content, self.folder / "downloads", dropped)
        try:
            corpus = Corpus(_with_progress(name, records), dropped, self.folder)
        except UserError as error:
            section = "val_sources" if name in options.val_sources else "sources"
            raise UserError(str(error).replace(f".sources.{name}.", f".{section}.{name}.")) from None
        except OSError as error:
            error.filename = error.filename or str(self.folder)  # the file that a source is read into has no name
            raise
        if not len(corpus.entries):
            corpus.close()
            raise UserError(f"Nothing in source {name} can be used ({describe(dropped)}). Check its path and format.")
        uncut = corpus.entries
        for splitter in SPLITTERS.values() if cut else ():
            corpus.entries = uncut
            corpus.entries = splitter(self.settings, self.stage).cut_long_documents(corpus)
            if fingerprint in ("", corpus.fingerprint):
                break
        return corpus

    def is_unchanged(self, name: str, source: SourceSettings, fingerprint: str) -> bool:
        """Tell whether a source still has that fingerprint, and log it if not. A download is pinned to a commit."""
        if not source.path and is_streamed(name, source):
            return True
        try:
            check_source(name, source, STAGES[self.stage].content)
            with closing(self.read(name, source, fingerprint)) as corpus:
                if corpus.fingerprint == fingerprint:
                    return True
            detail = ""
        except UserError as error:
            detail = f" ({error})"
        log(f"Source {name} has changed{detail}. The stage keeps the data that it began with; --restart starts anew.")
        return False


def limited(settings: Settings, stage: StageName, name: str, max_tokens: int | None) -> SourceSettings:
    """Return the settings of a stage's source, with another limit."""
    options = settings.stage(stage)
    return (options.sources | options.val_sources)[name].model_copy(update={"max_tokens": max_tokens})


def _with_progress(name: str, records: Iterator[Record]) -> Iterator[Record]:
    with progress(f"reading {name}") as update:
        for count, record in enumerate(records):
            if count < 1000 or count % 1000 == 0:
                update(None, f"{count:,} so far")
            yield record
