"""Tool calls of SmolLM2-135M-Instruct before and after 20 minutes of SFT, and through llama-server.

    python benchmarks/tool_calls.py TRAIN.jsonl TEST.jsonl --work runs/tools

It needs the test dependencies and `.ci/install llama.cpp`. Keep the machine idle.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from common import BASE, Bundle, even_sample, fit, llama_server, read_lines, write_lines
from openai import OpenAI

from niels_gpt import api

CAP, SERVED_ROWS = 160, 12


def print_scores(model: str | Path, rows: Path) -> None:
    print(model, json.dumps(api.evaluate(model=model, chat=rows)["chat"]["tool_calls"]), flush=True)


def as_pairs(functions: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--time", default="20m")
    parser.add_argument("--rows-before", type=int, default=70, help="how many rows the starting model is asked")
    args = parser.parse_args()
    rows, run = read_lines(args.test), args.work / "run"
    seconds, summary = fit(run, "--config", "task", "--chat", args.train, "--time", args.time)
    print(f"fit: {seconds:.0f} s by the wall, {summary['epochs']:.2f} epochs")
    print_scores(run, args.test)

    bundle = Bundle(api.export(run_dir=run, out=args.work / "bundle"))
    gguf = api.export(run_dir=run, format="gguf", out=args.work / "gguf")
    served, same, follow_up = even_sample(rows, SERVED_ROWS), 0, None
    with llama_server(gguf, "--ctx-size", "2048", "--threads", str(torch.get_num_threads())) as server:
        ask: Any = OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none").chat.completions.create
        for row in served:
            question, options = row["messages"][0], {"model": "m", "tools": row["tools"], "max_tokens": CAP}
            message = ask(messages=[question], **options).choices[0].message
            calls = message.tool_calls or []
            (ours,) = bundle.answer([question["content"]], CAP, tools=row["tools"])
            expected = as_pairs([call["function"] for call in ours["tool_calls"]])
            same += as_pairs([call.function.model_dump() for call in calls]) == expected
            if calls and not follow_up:
                results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in calls]
                follow_up = ask(messages=[question, message, *results], **options).choices[0]
    print(f"Through llama-server, the bundle's calls in {same} of {len(served)} rows. After a result: {follow_up}")
    print_scores(BASE, write_lines(args.work / "sample.jsonl", even_sample(rows, args.rows_before)))


if __name__ == "__main__":
    main()
