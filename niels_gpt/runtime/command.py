"""The command line of a bundle's `inference.py`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from .bundle import load_config_and_tokenizer, load_model
from .errors import MAX_JSON_BYTES, UserError, parse_json, read_json
from .generation import MAX_CAP, encode_request, generate
from .precision import PROFILE_DTYPES, find_device


def main(bundle: Path) -> int:
    parser = argparse.ArgumentParser(description="Answer a chat, and print the result as one JSON object.")
    request = parser.add_mutually_exclusive_group(required=True)
    request.add_argument("--prompt", metavar="TEXT", help="a single user turn")
    request.add_argument("--messages-json", metavar="FILE", help="a JSON array of messages; - is standard input")
    parser.add_argument("--model-directory", metavar="DIR", type=Path, default=bundle, help="default: this bundle")
    parser.add_argument("--profile", choices=list(PROFILE_DTYPES), help="default: the fastest for the device")
    parser.add_argument("--max-new-tokens", metavar="N", type=_integer_if_possible, help=f"1..{MAX_CAP}")
    parser.add_argument("--device", metavar="D", default="auto", help="auto (default), cpu, cuda, cuda:N or mps")
    args = parser.parse_args()
    try:
        messages = _read_messages(args)
        device = find_device(args.device)
        config, tokenizer = load_config_and_tokenizer(args.model_directory)
        encode_request(config, tokenizer, messages, args.max_new_tokens)  # reject before the weights are read
        model = load_model(args.model_directory, config).to(device)
        result = generate(model, tokenizer, messages, args.max_new_tokens, args.profile)
    except (UserError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    print(json.dumps(result))  # ASCII: safe in any locale, and no escape sequence reaches a terminal
    return 0


def _read_messages(args: argparse.Namespace) -> Any:
    if args.prompt is not None:
        return [{"role": "user", "content": args.prompt}]
    if args.messages_json == "-":
        return parse_json(sys.stdin.buffer.read(MAX_JSON_BYTES + 1), "Standard input")
    return read_json(Path(args.messages_json))


def _integer_if_possible(text: str) -> int | str:
    """Leave the complaint to `encode_request`, so that the command and the API word it alike."""
    try:
        return int(text)
    except ValueError:
        return text
