"""Print a model's answer as it comes. A model that knows no chats continues the prompt instead."""

import argparse
import sys
from collections.abc import Sequence

from niels_gpt.common.cli import CommandParser, run_command
from niels_gpt.common.console import log, printable
from niels_gpt.config.flags import add_model_flags
from niels_gpt.config.sampling import FOR_CHATS, FOR_TABLES, FOR_TEXT, default_sampling, describe
from niels_gpt.runtime.cli import add_options, sampling_of
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.terminal import show
from niels_gpt.runtime.tokenizer import chat_format_of


def generate(args: argparse.Namespace) -> None:
    asked = sampling_of(args).given()
    from niels_gpt.formats.load import LoadedModel

    model = LoadedModel(args.model, args.device, args.quantize, args.model_code, args.profile)
    continues, prompt = args.complete or not model.knows_chats, args.prompt
    if args.system is not None:
        if continues:
            raise UserError("A text that is continued has no system turn. Leave out --system.")
        prompt = [{"role": "system", "content": args.system}, {"role": "user", "content": prompt}]
    defaults = default_sampling(chat_format_of(model.tokenizer), model.model.task, continues).given()
    sampling = asked if args.temperature == 0 else defaults | asked
    limit = {"open_ended": True} if args.max_new_tokens is None else {"cap": args.max_new_tokens}
    options = {"profile": args.profile, "stop": args.stop, "schema": args.json_schema, **limit, **sampling}
    stream = model.stream(prompt, complete=continues, **options)
    if continues and sys.stdout.isatty():  # there the text reads as a whole, while a pipe gets only what is new
        print(printable(prompt), end="", flush=True)
    try:
        for chunk in stream:
            show(chunk)
    finally:
        show("\n")
    if stream.answer.is_looping:
        log("(Cut off, as it went round in circles.)")
    elif stream.result and stream.result["stop_reason"] == "max_new_tokens":
        log(f"(Cut off after {len(stream.answer.ids):,} tokens, by --max-new-tokens or the end of the context.)")


def parser() -> CommandParser:
    parser = CommandParser("generate", __doc__, '"Once upon a time"', '--model runs/auto --greedy "Who are you?"')
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="a user's turn, or the start of a text")
    add_model_flags(parser)
    add("--complete", action="store_true", help="continue PROMPT, even if the model knows chats")
    add("--system", metavar="TEXT", help="a system turn")
    add("--stop", metavar="TEXT", action="append", help="end before TEXT; repeatable")
    add("--json-schema", metavar="FILE", help="answer with a JSON object that fits this schema")
    add("--greedy", dest="temperature", action="store_const", const=0, help="always take the likeliest token")
    add_options(
        parser,
        f"The defaults for a text are {describe(FOR_TEXT)}. For an answer they are {describe(FOR_CHATS)} or, from a "
        f"model that learned a table, {describe(FOR_TABLES)}. A model of labels is greedy.",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(parser(), generate, argv)


if __name__ == "__main__":
    sys.exit(main())
