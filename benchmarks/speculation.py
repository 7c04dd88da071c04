"""Compare greedy answers with and without speculative decoding, one request at a time, in FP32 on the CPU.

    python benchmarks/speculation.py MODEL ROWS.jsonl --columns question

A prompt holds the row's `--columns`, as in `predict`. Rows that lack one are left out. Keep the machine idle.
"""

import argparse
from pathlib import Path
from unittest.mock import patch

from common import even_sample, read_lines, timed

from niels_gpt import api


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--columns", nargs="+", required=True)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--cap", type=int, default=64)
    args = parser.parse_args()
    rows = even_sample([row for row in read_lines(args.rows) if all(map(row.get, args.columns))], args.count)
    model = api.load(args.model, device="cpu")
    model.generate("Hello", cap=4)  # The first call is slow.
    plain_seconds = seconds = same = 0.0
    for row in rows:
        prompt = "\n".join(f"{name}: {row[name]}" if args.columns[1:] else row[name] for name in args.columns)
        with patch("niels_gpt.runtime.prompt_lookup.DRAFT_TOKENS", 0):  # Users have no switch for it.
            plain_took, plain_text = timed(model.generate, prompt, cap=args.cap)
        took, text = timed(model.generate, prompt, cap=args.cap)
        plain_seconds, seconds, same = plain_seconds + plain_took, seconds + took, same + (text == plain_text)
    print(
        f"{seconds / len(rows):.2f} s a request, and {plain_seconds / len(rows):.2f} s without drafts: "
        f"{plain_seconds / seconds:.2f} times as fast. {same:.0f} of {len(rows)} answers are the same."
    )


if __name__ == "__main__":
    main()
