"""Talk to a model in the terminal. With standard input from a pipe, each line is a turn."""

import argparse
import sys
from collections.abc import Sequence

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import log
from niels_gpt.config.flags import add_model_code_flag
from niels_gpt.config.stages import STAGES
from niels_gpt.runtime.cli import add_options, sampling_of
from niels_gpt.runtime.errors import UserError


def chat(args: argparse.Namespace) -> None:
    if isinstance(args.max_new_tokens, str) or args.max_new_tokens == 0:
        raise UserError("--max-new-tokens must be a whole number, 1 or more.")
    sampling = sampling_of(args)
    from niels_gpt.formats.load import open_as_trained
    from niels_gpt.runs.folder import Run
    from niels_gpt.runtime.conversation import Conversation, talk
    from niels_gpt.runtime.decoder import decoder_for
    from niels_gpt.runtime.devices import device_of
    from niels_gpt.runtime.quantization import quantize_model

    saved = open_as_trained(args.model or str(Run.newest().path), args.model_code)
    if not saved.base and all(STAGES[stage["stage"]].content == "text" for stage in saved.stages):
        log("This model was only pretrained, and has not learned to answer. `fit --stage sft` teaches it.")
    device = device_of(args.device, args.quantize, args.profile, sum(each.numel() for each in saved.model.parameters()))
    decoder = decoder_for(quantize_model(saved.model, args.quantize).to(device), args.profile)
    talk(Conversation(decoder, saved.tokenizer.runtime, args.max_new_tokens, sampling, unbound=True))


def parser() -> CommandParser:
    parser = CommandParser("chat", __doc__, "--model runs/auto")
    kinds = "a run (default: the newest), checkpoint, bundle, Transformers folder or hub id"
    parser.add_argument("--model", metavar="M", help=kinds)
    add_model_code_flag(parser)
    add_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), chat, argv)


if __name__ == "__main__":
    sys.exit(main())
