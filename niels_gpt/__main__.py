"""`niels-gpt COMMAND`, the same as `python -m niels_gpt.COMMAND`."""

import argparse
import importlib
import sys

from niels_gpt import __version__
from niels_gpt.common.cli import CommandParser

COMMANDS = {
    "fit": "train; the same command again resumes",
    "prepare": "build the tokenizer and the caches, and show the data",
    "sweep": "measure this machine, and write the config that trains fastest on it",
    "evaluate": "measure a model on text, chats and tasks",
    "predict": "answer every row of a table",
    "report": "write one HTML page about a run, or several compared",
    "export": "write a model as a folder that runs without the trainer",
    "generate": "print a model's answer, or have it continue a text",
    "chat": "talk to a model in the terminal",
    "doctor": "check this machine's devices, time them, and say what to change",
}


def main() -> int:
    examples = "fit --config auto --time 30m --text books/ --chat chats.jsonl", "chat", "export"
    parser = CommandParser("", "Train a small chat model on your own text. Each command has a --help.", *examples)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=True, parser_class=argparse.ArgumentParser
    )
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2]).command
    return importlib.import_module(f"niels_gpt.{command}").main(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
