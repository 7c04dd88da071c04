"""The command line of a bundle's `inference.py`. It checks its input before it imports torch or reads weights."""

import argparse
import gc
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from .bundle import load_config_and_tokenizer, load_model
from .config import ModelConfig
from .errors import UserError, parse_json, read_bytes, read_limited
from .request import PROFILES, QUANTIZATIONS, Request, RequestBuilder
from .sampling import Sampling
from .terminal import log, show

if TYPE_CHECKING:
    from .decoder import Decoder

BATCH_HINT = 'Write each chat on one line, such as {"prompt": "Hello"}.'
GREEDY_HINT = "Decoding is greedy without one of the first four."

Entry = tuple[dict[str, Any], Request | None]  # the start of a line's output record and its request, or an error record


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
    parser.add_argument("--json-schema", metavar="FILE", help="answer with a JSON object that fits this schema")
    parser.add_argument("--tools-json", metavar="FILE", help="a JSON array of the tools that the model may call")
    parser.add_argument("--stop", metavar="TEXT", action="append", help="end the answer before TEXT; repeatable")
    parser.add_argument("--logprobs", action="store_true", help="add each token's log-probability to the result")
    parser.add_argument("--confidence", action="store_true", help="add the answer's confidence, 0 to 1, to the result")
    parser.add_argument("--model-directory", metavar="DIR", type=Path, default=bundle, help="default: this bundle")
    add_options(parser)
    args = parser.parse_args()
    if args.stream and args.batch is not None:
        parser.error("--stream shows one answer, so it cannot go with --batch")
    for_chats = {"--choices": args.choices, "--json-schema": args.json_schema, "--tools-json": args.tools_json}
    for flag, given in for_chats.items():
        if given is not None and (args.chat or args.complete is not None):
            parser.error(f"{flag} goes with --prompt, --messages-json or --batch")
    if (args.logprobs or args.confidence) and (args.stream or args.chat):
        parser.error("--logprobs and --confidence add to the JSON result, which --stream and --chat do not print")
    if args.stop and args.chat:
        parser.error("--stop cannot go with --chat")
    try:
        config, tokenizer = load_config_and_tokenizer(args.model_directory)
        builder = RequestBuilder(
            config,
            tokenizer,
            args.max_new_tokens,
            choices=None if args.choices is None else _parse_choices(*_read(args.choices)),
            schema=args.json_schema,
            tools=None if args.tools_json is None else parse_json(*_read(args.tools_json)),
            stop=args.stop,
            logprobs=args.logprobs,
            confidence=args.confidence,
            **sampling_of(args).given(),
        )
        load = partial(_load, args, config)
        if args.chat:
            decoder = load()
            from .conversation import Conversation, talk

            talk(Conversation(decoder, tokenizer, args.max_new_tokens, builder.sampling))
        elif args.batch is not None:
            _answer_batch(read_batch(*_read(args.batch), builder.chat), load, tokenizer)
        elif args.complete is not None:
            _answer(builder.completion(args.complete), load(), tokenizer, args.stream)
        elif args.prompt is not None:
            _answer(builder.chat([{"role": "user", "content": args.prompt}]), load(), tokenizer, args.stream)
        else:
            _answer(builder.chat(parse_json(*_read(args.messages_json))), load(), tokenizer, args.stream)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        return 141
    except (UserError, OSError) as error:
        log(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def add_options(parser: argparse.ArgumentParser, on_sampling: str = GREEDY_HINT) -> None:
    """Add the flags that a bundle's command shares with `niels-gpt chat` and `niels-gpt generate`."""
    add = parser.add_argument
    add("--max-new-tokens", metavar="N", type=_integer_if_possible, help="the longest answer")
    add("--profile", choices=PROFILES, help="default: the fastest for the device")
    add_device_flags(parser)
    add = parser.add_argument_group("sampling", on_sampling).add_argument
    add("--temperature", metavar="T", type=float, help="divides the logits; 0 is greedy")
    add("--top-k", metavar="K", type=int, help="keep the K likeliest tokens")
    add("--top-p", metavar="P", type=float, help="keep the likeliest tokens that add up to P")
    add("--min-p", metavar="P", type=float, help="keep the tokens at least P times as likely as the likeliest")
    add("--repetition-penalty", metavar="R", type=float, help="above 1, discourages tokens that came before")
    add("--seed", metavar="N", type=int, help="the same seed gives the same answer; default: a new one")


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", default="auto", help="auto (default), cpu, cuda, cuda:N or mps")
    parser.add_argument("--quantize", choices=QUANTIZATIONS, help="round the weights first, for speed on a CPU")


def sampling_of(args: argparse.Namespace) -> Sampling:
    return Sampling(**{field.name: getattr(args, field.name) for field in fields(Sampling)})


def _integer_if_possible(text: str) -> int | str:
    """Leave the complaint to `checked_cap`, so that the command and the API word it alike."""
    return int(text) if text.isdecimal() else text


@contextmanager
def importing_torch() -> Iterator[None]:
    """Hide from the garbage collector the million objects that torch makes, which it would visit many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def _load(args: argparse.Namespace, config: ModelConfig) -> "Decoder":
    with importing_torch():
        model = load_model(args.model_directory, config, args.quantize)
    from .decoder import Decoder
    from .devices import device_of

    weights = sum(weight.numel() for weight in model.parameters()) if args.batch is None else math.inf
    return Decoder(model.to(device_of(args.device, args.quantize, args.profile, weights)), args.profile)


def _answer(request: Request, decoder: "Decoder", tokenizer: Tokenizer, stream: bool) -> None:
    from .generation import Stream, results

    if stream:
        for chunk in Stream(decoder, tokenizer, request):
            show(chunk)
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
    """Return the bytes of a file or of standard input, and its name for error messages."""
    if name == "-":
        return read_limited(sys.stdin.buffer, "Standard input"), "Standard input"
    return read_bytes(Path(name), pipes=True), name


def _parse_choices(data: bytes, origin: str) -> Any:
    """Parse the file of `--choices`: a JSON array, or a choice on each line."""
    with suppress(UserError):
        if isinstance(choices := parse_json(data, origin), list):
            return choices
    try:
        return [line.strip() for line in data.decode("utf-8-sig").splitlines() if line.strip()]
    except UnicodeError:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None


def read_batch(data: bytes, origin: str, make_request: Callable[[Any], Request]) -> list[Entry]:
    """Parse the file of `--batch`, JSON Lines with a chat in each, into an entry for each line that is not blank."""
    lines = _lines(data, origin)
    if not (entries := [_entry(number, line, make_request) for number, line in enumerate(lines, 1) if line.strip()]):
        raise UserError(f"{origin} is empty. Give JSON Lines with a chat in each.")
    return entries


def _lines(data: bytes, origin: str) -> list[bytes]:
    """Split a batch into lines of UTF-8. They stay undecoded, so that a wrong byte spoils only its own line."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        try:
            data = data.decode(encoding).encode()
        except UnicodeError:
            raise UserError(f"{origin} is not Unicode text. Save it as UTF-8.") from None
    with suppress(UserError):  # one JSON value on any number of lines: a chat, or an array of what lines hold
        whole = parse_json(data, origin)
        if whole and isinstance(whole, list) and not any(isinstance(item, dict) and "role" in item for item in whole):
            return [json.dumps(item).encode() for item in whole]
        data = data.removesuffix(data.lstrip()) + json.dumps(whole).encode()  # it keeps the line that it begins on
    return data.replace(b"\r\r\n", b"\n").splitlines()  # Windows doubles the \r of a program that writes its own


def _entry(number: int, line: bytes, make_request: Callable[[Any], Request]) -> Entry:
    record: dict[str, Any] = {}
    try:
        value = parse_json(line, "The line")
        if isinstance(value, dict) and "id" in value:
            record["id"] = _checked_id(value.pop("id"))
        return record, make_request(_messages(value))
    except UserError as error:
        if isinstance(cause := error.__context__, json.JSONDecodeError):  # whose own message would say "line 1"
            error = UserError(f"The line is not valid JSON at column {cause.colno}. {BATCH_HINT}")
        return record | {"line": number, "error": str(error)}, None


def _checked_id(value: Any) -> Any:
    """Refuse an id with NaN or infinity, which Python reads but the output's JSON cannot hold."""
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise UserError("The id holds a number that is not finite") from None
    return value


def _messages(value: Any) -> Any:
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        raise UserError(f"The line is neither an array of messages nor an object. {BATCH_HINT}")
    if value.keys() == {"prompt"}:
        return [{"role": "user", "content": value["prompt"]}]
    if value.keys() == {"messages"}:
        return value["messages"]
    raise UserError(f"An object must have either messages or prompt, and may have an id; got {list(value)!s:.200}")
