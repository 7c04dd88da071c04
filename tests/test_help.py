import importlib
import shlex

import pytest

from niels_gpt.__main__ import COMMANDS
from niels_gpt.common.paths import CONFIGS


def parser_of(name):
    return importlib.import_module(f"niels_gpt.{name}").parser()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_begins_with_examples_that_the_command_takes(name):
    parser = parser_of(name)
    heading, *examples = parser.format_help().partition("\n\n")[0].splitlines()
    assert heading.startswith("example")
    assert examples
    for program, command, *args in map(shlex.split, examples):
        assert (program, command) == ("niels-gpt", name)
        parser.parse_args(args)


def test_the_help_of_fit_has_a_sentence_for_every_preset():
    lines = parser_of("fit").format_help().partition("\npresets:\n")[2].splitlines()
    assert {line.split()[0] for line in lines} == {file.stem for file in CONFIGS.glob("*.yaml")}
    assert all(line.endswith(".") and len(line) <= 80 for line in lines)
