"""The command line of a bundle's `inference.py`. It checks its input before it imports torch or reads weights."""

import argparse
import gc
import json
import math
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from .batch_file import Entry, read_batch
from .bundle import load_config_and_tokenizer, load_model
from .choices import encode_choices, parse_choices
from .config import ModelConfig
from .errors import UserError, parse_json, read_bytes, read_limited
from .options import add_options, device_of, sampling_of
from .request import Request, chat_request, checked_cap, completion_request
from .terminal import log, show

if TYPE_CHECKING:
    from .decoder import Decoder


def main(bundle: Path) -> int:
    parser = argparse.ArgumentParser(description="Answer a chat, and print the result as one JSON object.")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--prompt", metavar="TEXT", help="a single user turn")
    add("--messages-json", metavar="FILE", help="a JSON array of messages; - is standard input")
    add("--complete", metavar="TEXT", help="continue a document that begins with TEXT")
    add("--batch", metavar="FILE", help="JSON Lines with a chat in each; - is standard input")
    add("--chat", action="store_true", help="talk in the terminal")
    parser.add_argument("--stream", action="store_true", help="print only the text, as it comes")
    parser.add_argument("--choices", metavar="FILE", help="answer with one of these: a JSON array, or one on each line")
    parser.add_argument("--tools-json", metavar="FILE", help="a JSON array of the tools that the model may call")
    parser.add_argument("--model-directory", metavar="DIR", type=Path, default=bundle, help="default: this bundle")
    add_options(parser)
    args = parser.parse_args()
    if args.stream and args.batch is not None:
        parser.error("--stream shows one answer, so it cannot go with --batch")
    for flag, given in (("--choices", args.choices), ("--tools-json", args.tools_json)):
        if given is not None and (args.chat or args.complete is not None):
            parser.error(f"{flag} goes with --prompt, --messages-json or --batch")
    try:
        config, tokenizer = load_config_and_tokenizer(args.model_directory)
        cap, sampling = checked_cap(config, args.max_new_tokens), sampling_of(args)
        choices = encode_choices(tokenizer, None if args.choices is None else parse_choices(*_read(args.choices)))
        tools = None if args.tools_json is None else parse_json(*_read(args.tools_json))
        request_for = partial(chat_request, config, tokenizer, cap=cap, sampling=sampling, choices=choices, tools=tools)
        load = partial(_load, args, config)
        if args.chat:
            decoder = load()
            from .conversation import Conversation, talk

            talk(Conversation(decoder, tokenizer, args.max_new_tokens, sampling))
        elif args.batch is not None:
            _answer_batch(read_batch(*_read(args.batch), request_for), load, tokenizer)
        elif args.complete is not None:
            _answer(completion_request(config, tokenizer, args.complete, cap, sampling), load(), tokenizer, args.stream)
        elif args.prompt is not None:
            _answer(request_for([{"role": "user", "content": args.prompt}]), load(), tokenizer, args.stream)
        else:
            _answer(request_for(parse_json(*_read(args.messages_json))), load(), tokenizer, args.stream)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        return 141
    except (UserError, OSError) as error:
        log(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _load(args: argparse.Namespace, config: ModelConfig) -> "Decoder":
    gc.disable()  # importing torch makes a million objects that stay, and the collector would visit them many times
    try:
        model = load_model(args.model_directory, config, args.quantize)
    finally:
        gc.freeze()
        gc.enable()
    from .decoder import Decoder

    weights = sum(weight.numel() for weight in model.parameters()) if args.batch is None else math.inf
    return Decoder(model.to(device_of(args.device, args.quantize, args.profile, weights)), args.profile)


def _answer(request: Request, decoder: "Decoder", tokenizer: Tokenizer, stream: bool) -> None:
    from .generation import Stream, results

    if stream:
        for piece in Stream(decoder, tokenizer, request):
            show(piece)
    # JSON is printed as ASCII: it is safe in any locale, and no escape sequence reaches a terminal.
    print("" if stream else json.dumps(next(results(decoder, tokenizer, [request]))), flush=True)


def _answer_batch(entries: list[Entry], load: Callable[[], "Decoder"], tokenizer: Tokenizer) -> None:
    if requests := [request for _, request in entries if request]:
        decoder = load()
        from .generation import results

        answers = results(decoder, tokenizer, requests)
    for record, request in entries:
        print(json.dumps(record | next(answers) if request else record), flush=True)
    if bad := [record for record, request in entries if not request]:
        report = f"{len(bad)} of {len(entries)} lines got an error record. Line {bad[0]['line']}: {bad[0]['error']}"
        if not requests:
            raise UserError(report)
        log(report)


def _read(name: str) -> tuple[bytes, str]:
    """The bytes of a file, and what to call it."""
    if name == "-":
        return read_limited(sys.stdin.buffer, "Standard input"), "Standard input"
    return read_bytes(Path(name), pipes=True), name
