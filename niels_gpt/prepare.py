"""Build the tokenizer and the caches that `fit` would use, and show the data."""

import sys
from collections.abc import Sequence
from typing import Any, TextIO, Unpack

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import log
from niels_gpt.common.paths import PathLike
from niels_gpt.config.flags import Flags, training_parser
from niels_gpt.runs.run_config import resolve
from niels_gpt.runs.stored_rows import stores_rows


@stores_rows
def prepare(
    config: PathLike | None = None, *, show: int = 0, stream: TextIO | None = None, **flags: Unpack[Flags]
) -> dict[str, Any]:
    """Build the tokenizer and the caches, and return each stage's table of sources."""
    run_config = resolve(config, flags)

    # These imports take seconds, so `--help` and a mistake in the flags are answered before them.
    from niels_gpt.autotune.planner import Planner
    from niels_gpt.common.memory import explaining_lack_of_memory
    from niels_gpt.data.display import print_examples, print_table, warn_of_limits
    from niels_gpt.runs.checkpoint import read_checkpoint
    from niels_gpt.runs.resume import changes_since_start
    from niels_gpt.training.run_lock import working_on

    run = run_config.run
    with working_on(run_config):
        with explaining_lack_of_memory(run_config.stages[0]):
            datamodules = Planner(run_config).prepare_all()
        for datamodule in datamodules:
            datamodule.read_for(step=None)
            if stream:
                print_table(datamodule.data, stream)
                print_examples(datamodule.data, datamodule.tokenizer, show, stream)
                print(file=stream)
            warn_of_limits(datamodule.data)
            if run_config.restart:
                run.stage(datamodule.stage).move_aside()
        begun = [folder for folder in map(run.stage, run_config.stages) if folder.started]
        if any(changes_since_start(read_checkpoint(each.last), run_config.settings, each.stage) for each in begun):
            log("The run began with other settings, and keeps them. `fit --restart` with these flags starts anew.")
        else:
            run_config.store()
    return {datamodule.stage: datamodule.data.table for datamodule in datamodules}


def parser() -> CommandParser:
    parser = training_parser("prepare", __doc__, "--text books/ --chat chats.jsonl --show 3")
    parser.add_argument("--show", metavar="N", type=int, default=0, help="print N examples of each source")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), lambda args: prepare(**vars(args), stream=sys.stdout), argv)


if __name__ == "__main__":
    sys.exit(main())
