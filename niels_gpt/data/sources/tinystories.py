"""TinyStories, whose text files end each story with a line `<|endoftext|>`."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from niels_gpt.data.sources.records import cut_into_blocks

# UTF-8 that was once read as Windows-1252. The closing quote's last byte has no letter there, so it may be gone.
_MISREAD = {mark.encode().decode("cp1252"): mark for mark in "“‘’–—…é"} | {"â€\x9d": "”", "â€": "”"}


def split_stories(lines: Iterable[str]) -> Iterator[str]:
    for is_separator, story in groupby(lines, lambda line: line.strip() == "<|endoftext|>"):
        if not is_separator:
            yield from cut_into_blocks(story)


def repair_story(story: str) -> str:
    for misread, mark in _MISREAD.items():
        story = story.replace(misread, mark)
    return story.strip()
