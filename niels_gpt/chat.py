"""Talk to a model in the terminal. With standard input from a pipe, each line is a turn."""

import argparse
import shlex
import sys
from collections.abc import Sequence

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import log
from niels_gpt.config.flags import add_model_flags
from niels_gpt.runtime.cli import add_options, sampling_of
from niels_gpt.runtime.errors import UserError


def chat(args: argparse.Namespace) -> None:
    if isinstance(args.max_new_tokens, str) or args.max_new_tokens == 0:
        raise UserError("--max-new-tokens must be a whole number, 1 or more.")
    sampling = sampling_of(args)
    from niels_gpt.formats.load import LoadedModel
    from niels_gpt.runtime.conversation import Conversation, talk
    from niels_gpt.runtime.decoder import decoder_for

    loaded = LoadedModel(args.model, args.device, args.quantize, args.model_code, args.profile)
    if not loaded.knows_chats:
        flags = {"--model": args.model, "--model-code": args.model_code}
        given = "".join(f"{flag} {shlex.quote(value)} " for flag, value in flags.items() if value)
        log(
            "This model was only pretrained, and has not learned to answer. `fit --stage sft` teaches it.\n"
            f'To have it continue a text, run: niels-gpt generate {given}"Once upon a time"'
        )
    decoder = decoder_for(loaded.model, args.profile)
    talk(Conversation(decoder, loaded.tokenizer, args.max_new_tokens, sampling, unbound=True))


def parser() -> CommandParser:
    parser = CommandParser("chat", __doc__, "--model runs/auto")
    add_model_flags(parser)
    add_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), chat, argv)


if __name__ == "__main__":
    sys.exit(main())
