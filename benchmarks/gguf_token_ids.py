"""Where llama.cpp cuts a text otherwise than a model's own tokenizer, and what that does to its loss.

    python benchmarks/gguf_token_ids.py --model M --text PATH... [--characters 500000]

Each path is a folder of text files that the model has not seen. `llama-tokenize` must be on PATH.
"""

import argparse
import json
import subprocess
import tempfile
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from common import Bundle, read_books

from niels_gpt import api

BOS = 2  # Every tokenizer that niels-gpt trains has this id.
BYTE_PIECES = {f"<0x{byte:02X}>" for byte in range(256)}

Stretch = tuple[list[int], list[int]]  # our ids and llama.cpp's, for the same text


def excerpt(path: Path, characters: int) -> str:
    """The same amount from the start of each document."""
    texts = read_books(path)
    return "\n".join(text[: characters // len(texts)] for text in texts)


def llama_cpp_ids(model_file: Path, text: str) -> list[int]:
    command = ["llama-tokenize", "--model", str(model_file), "--stdin", "--ids"]
    command += ["--no-bos", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def aligned(bundle: Bundle, ours: list[int], theirs: list[int]) -> list[Stretch]:
    """The ids between each two cuts that both tokenizers make."""
    pieces = [bundle.tokenizer.id_to_token(token) for token in range(bundle.tokenizer.get_vocab_size())]
    sizes = [1 if piece in BYTE_PIECES else len(piece.encode()) for piece in pieces]
    our_cuts, their_cuts = (
        {offset: index for index, offset in enumerate(accumulate((sizes[token] for token in ids), initial=0))}
        for ids in (ours, theirs)
    )
    assert max(our_cuts) == max(their_cuts), "llama.cpp read another text"
    shared = pairwise(sorted(our_cuts.keys() & their_cuts.keys()))
    return [(ours[our_cuts[a] : our_cuts[b]], theirs[their_cuts[a] : their_cuts[b]]) for a, b in shared]


@torch.no_grad()
def summed_loss(bundle: Bundle, stretches: list[list[int]], window: int) -> float:
    """In windows of so many stretches, so that both sides are cut at the same places in the text."""
    total = 0.0
    for start in range(0, len(stretches), window):
        tokens = [token for stretch in stretches[start : start + window] for token in stretch]
        ids = torch.tensor([BOS, *tokens])
        total += torch.nn.functional.cross_entropy(bundle.model(ids[None, :-1])[0], ids[1:], reduction="sum").item()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--characters", type=int, default=500_000, help="at most, from each path")
    parser.add_argument("--window", type=int, default=192, help="in tokens, about")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bundle = Bundle(api.export(model=args.model, out=Path(folder, "bundle")))
        gguf = api.export(model=args.model, out=Path(folder, "gguf"), format="gguf")
        print(f"| Text | Tokens | Places that differ | Loss | With llama.cpp's ids | Change |\n|{' --- |' * 6}")
        for path in args.text:
            text = excerpt(path, args.characters)
            ids = bundle.encode(text)
            stretches = aligned(bundle, ids, llama_cpp_ids(gguf / "model.gguf", text))
            ours, theirs = (summed_loss(bundle, list(side), args.window) for side in zip(*stretches, strict=True))
            print(
                f"| {path.name} | {len(ids):,} | {sum(one != other for one, other in stretches):,} "
                f"| {ours / len(ids):.4f} | {theirs / len(ids):.4f} | {theirs / ours - 1:+.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
