"""Tool calls of SmolLM2-135M-Instruct before and after 20 minutes of SFT, and through llama-server.

    python benchmarks/tool_calls.py TRAIN.jsonl TEST.jsonl --work runs/tools

It needs the test dependencies and `.ci/install llama.cpp`. Keep the machine idle.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from common import BASE, fit, llama_server
from openai import OpenAI

from niels_gpt import api
from niels_gpt.data.examples import even_picks
from niels_gpt.data.readers.chats import read_chats
from niels_gpt.data.sources.records import Dropped
from niels_gpt.evaluation.questions import first_question
from niels_gpt.evaluation.scoring import answer_metrics
from niels_gpt.formats.loading import open_model
from niels_gpt.runtime.chat_format import calls_in

CAP, SERVED_ROWS = 160, 12


def measured(model: Any, records: list[Any]) -> list[str]:
    """What `evaluate --chat` gives under `tool_calls`, without its pass for the loss."""
    saved = open_model(str(model))
    scores, said = answer_metrics(saved, [first_question(saved, record) for record in records], [], CAP)
    print(model, json.dumps(scores["tool_calls"]), flush=True)
    return [one.text or "" for one in said]


def as_pairs(functions: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows-before", type=int, help="ask the starting model only an even sample of the rows")
    args = parser.parse_args()
    records: list[Any] = list(read_chats([str(args.test)], Dropped()))
    seconds, summary = fit(run := args.work / "run", "--config", "task", "--chat", args.train, "--time", "20m")
    print(f"fit: {seconds:.0f} s by the wall, {summary['epochs']:.2f} passes")
    said = measured(run, records)

    api.export(run_dir=run, format="gguf", out=args.work / "gguf")
    same = answered = 0
    with llama_server(args.work / "gguf", "--ctx-size", "2048", "--threads", str(torch.get_num_threads())) as server:
        ask: Any = OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none").chat.completions.create
        for at in even_picks(len(records), SERVED_ROWS):
            asked = records[at].content[0]
            messages, options = (
                [{"role": "user", "content": asked["content"]}],
                {"model": "m", "tools": asked["tools"], "max_tokens": CAP},
            )
            message = ask(messages=messages, **options).choices[0].message
            calls = message.tool_calls or []
            ours = as_pairs([call["function"] for call in calls_in(said[at])[0]])
            same += as_pairs([call.function.model_dump() for call in calls]) == ours
            if calls and not answered:
                results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in calls]
                answered = ask(messages=[*messages, message, *results], **options).choices[0]
    print(f"Through llama-server, the same calls in {same} of {SERVED_ROWS} rows. After a result: {answered}")
    measured(BASE, [records[at] for at in even_picks(len(records), args.rows_before)])


if __name__ == "__main__":
    main()
