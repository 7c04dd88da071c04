"""Printing text that a model or a file supplied, without letting it control the terminal."""

import re
import sys

# Control characters but tab and newline, the marks that reorder a line, and what cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace the characters that could control a terminal with their escapes."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def log(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Write part of an answer, at once and in whatever encoding standard output has."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
