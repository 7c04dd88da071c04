"""Tool calls, from the file to the application."""

import json
from importlib.metadata import distribution

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    Dropped,
    Encoder,
    chat,
    command,
    describe,
    export_transformers,
    generate,
    load_bundle,
    open_model,
    python,
    read_chats,
    read_json,
    sets,
)
from llama_cpp import F32_ATTENTION, serving
from tiny_transformers import CHATML, CHATML_TOKENS, GEMMA, byte_level, gemma_like, save_model, their_prompt
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer

from niels_gpt import api
from niels_gpt.evaluation.grades import grade_calls
from niels_gpt.evaluation.questions import Question
from niels_gpt.runtime.chat_format import calls_in
from niels_gpt.runtime.request import encode_prompt
from niels_gpt.runtime.tools import HERMES

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's", "parameters": SCHEMA}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {"content": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
ASKED, ANSWERED = chat("Weather in Oslo?", "It rains.")
RESULT = {"role": "tool", "content": "rain"}


def calling(*arguments, name="weather", **more):
    calls = [{"type": "function", "function": {"name": name, "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def written(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def read(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    dropped = Dropped()
    return [record.content for record in read_chats([str(path)], dropped)], dropped


OSLO = calling({"city": "Oslo"})
WHOLE = [ASKED, OSLO, RESULT, ANSWERED]


def test_every_form_of_a_call_gives_the_same_chat(tmp_path):
    as_string = calling('{"city":"Oslo"}', content=None)
    old = {"role": "assistant", "function_call": as_string["tool_calls"][0]["function"]}
    said = ASKED["content"], json.dumps(OSLO["tool_calls"][0]["function"]), "rain", ANSWERED["content"]
    share = [
        {"from": who, "value": text}
        for who, text in zip(("human", "function_call", "observation", "gpt"), said, strict=True)
    ]
    chats, dropped = read(
        tmp_path / "a.jsonl",
        {"messages": WHOLE, "tools": TOOLS},
        {"messages": [ASKED, as_string, RESULT | {"tool_call_id": "1"}, ANSWERED], "tools": json.dumps(TOOLS)},
        {"messages": [ASKED, old, RESULT | {"role": "function", "name": "weather"}, ANSWERED], "functions": [WEATHER]},
        {"conversations": share, "tools": json.dumps([WEATHER])},
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": OSLO["tool_calls"][0]["function"]}]}
    assert (chats, dropped) == ([[ASKED | {"tools": TOOLS}, call, RESULT, ANSWERED]] * 4, {})

    other = {
        "messages": [ASKED, calling({"content": 1}, name="clock")],
        "tools": [{"type": "function", "function": CLOCK}],
    }
    pq.write_table(pa.Table.from_pylist([{"messages": WHOLE, "tools": TOOLS}, other]), tmp_path / "a.parquet")
    assert next(read_chats([str(tmp_path / "a.parquet")], Dropped())).content == chats[0]


def test_a_column_of_other_tools_costs_no_chat(tmp_path):
    chats, dropped = read(tmp_path / "a.jsonl", {"messages": [ASKED, ANSWERED], "tools": "hammer"})
    assert (chats, dropped.total()) == ([[ASKED, ANSWERED]], 1)


@pytest.mark.parametrize("last_only", [False, True])
def test_a_long_chat_is_never_cut_between_a_call_and_its_result(chat_run, last_only):
    encoder = Encoder(open_model(str(chat_run)).tokenizer, False, 60, last_turn_only=last_only)
    (encoded,) = encoder.encode("a", [([ASKED, calling({"city": "Oslo " * 30}), RESULT, ANSWERED], "a")])
    assert encoded == ([], ("chats too long for the context",))


def test_a_call_that_misses_its_tools_is_counted_and_shown(tmp_path):
    faulty = calling({"city": 3}), calling({}, name="other"), calling("{not json"), ANSWERED
    chats, dropped = read(
        tmp_path / "a.jsonl", *({"messages": [ASKED, one, RESULT, ANSWERED], "tools": TOOLS} for one in faulty)
    )
    assert not chats
    assert sorted(dropped.values()) == [1, 1, 2]
    assert "line 1: weather: 3 is not of type 'string'" in describe(dropped)
    assert "line 2: 'other' is not among its tools" in describe(dropped)


def published(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def qwen_like(folder, template):
    tokenizer = byte_level([*CHATML_TOKENS, "<tool_call>"], plain=["<think>", "</think>", "</tool_call>"])
    lines = pre_tokenizers.Split(Regex("\n+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([lines, tokenizer.pre_tokenizer])
    return save_model(folder, tokenizer=tokenizer, template=template, max_position_embeddings=2048)


PROMPTS = [
    [ASKED],
    [
        {"role": "system", "content": "Be <brief> & kind"},
        ASKED,
        calling({"city": "Zürich"}, {"city": "Oslo"}, content="Wait"),
        RESULT,
        RESULT,
    ],
    [ASKED, OSLO | {"reasoning_content": "Hm"}, RESULT],
    [ASKED, OSLO | {"reasoning_content": "Hm"}, RESULT, ANSWERED, ASKED],
]


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "chatml", "gemma"])
def test_prompts_with_tools_are_the_templates_own_and_survive_an_export(tmp_path, name):
    if name == "gemma":
        save_model(
            tmp_path / "in",
            tokenizer=gemma_like(),
            template=GEMMA,
            tokens={"bos_token": "<bos>", "eos_token": "<end_of_turn>"},
        )
    else:
        qwen_like(tmp_path / "in", CHATML if name == "chatml" else published(name))
    saved, folders = open_model(str(tmp_path / "in")), [tmp_path / "out"]
    if name.startswith("qwen"):
        folders.append(tmp_path / "in")
    else:
        assert saved.tokenizer.chat_format.tools is None
        saved.tokenizer = saved.tokenizer.with_format(tools=HERMES)
    export_transformers(saved, tmp_path / "out")
    back = open_model(str(tmp_path / "out"))
    for messages in PROMPTS:
        for tools in (TOOLS, None):
            ours, again = (
                encode_prompt(one.model.config, one.tokenizer.runtime, messages, tools) for one in (saved, back)
            )
            for folder in folders:
                assert ours == again == their_prompt(AutoTokenizer.from_pretrained(folder), messages, tools=tools)


def test_calls_and_reasoning_teach_where_the_template_has_a_place(tmp_path):
    rows = [
        {"messages": [chat(f"Weather {n}?")[0], OSLO | {"reasoning_content": "Hm"}, RESULT, ANSWERED], "tools": TOOLS}
        for n in range(3)
    ]
    read(tmp_path / "a.jsonl", *rows)

    def shown(template, *more):
        flags = (
            "--run-dir",
            tmp_path / f"run{len(template)}{len(more)}",
            "--init",
            qwen_like(tmp_path / "base", template),
        )
        out = command("prepare", "--stage", "sft", *flags, "--chat", tmp_path / "a.jsonl", "--show", 1, *more).out
        return out, [part.partition("⟧")[0] for part in out.split("⟦")[2:]]

    call = written("weather", '{"city": "Oslo"}') + "<|im_end|>"
    assert shown(published("qwen3"))[1] == [f"<think>\nHm\n</think>\n\n{call}", "It rains.<|im_end|>"]
    assert shown(published("qwen3"), "--set", "sft.last_turn_only=true")[1] == ["It rains.<|im_end|>"]
    out, supervised = shown(CHATML)
    assert supervised == [call, "It rains.<|im_end|>"]
    assert "reasoning traces: 3" in out
    assert "<tool_response>\nrain\n</tool_response>" in out


@pytest.mark.parametrize(
    ("text", "whole", "malformed"),
    [
        (written("a", '{"x": "</tool_call>"}') + " and " + written("b", "{}"), ["a", "b"], 0),
        (written("a", '{"x": 1,}') + written("b", "{}"), ["b"], 1),
        (written("a", "{}")[:-3], [], 1),
        (written("a", '"{}"') + written("a", '{"x": NaN}'), [], 2),
        (f"<think>{written('a', '{}')}</think>No", [], 0),
    ],
)
def test_a_malformed_call_is_reported_and_never_repaired(text, whole, malformed):
    calls, others = calls_in(text)
    assert ([call["function"]["name"] for call in calls], len(others)) == (whole, malformed)
    assert all(other in text for other in others)


def test_calls_are_graded_over_every_row():
    tools = [*TOOLS, {"function": CLOCK}]
    due = written("weather", '{"city": "Oslo", "days": 2}')
    said = [
        (due, written("weather", '{"days": 2.0, "city": "Oslo"}')),  # valid, right and exact
        (due, written("weather", '{"city": "Bergen"}')),  # valid and right
        (due, written("weather", "{}")),  # right
        (due, written("clock", "{}")),  # valid
        (due, "No."),
        ("No.", "I cannot."),  # all three
        ("No.", written("unknown", "{}")),
        ("No.", None),
    ]
    scores = grade_calls([Question([], "", [answer], tools) for answer, _ in said], [text for _, text in said])
    assert scores.pop("where_due") == {"rows": 5, "valid": 3 / 5, "right_name": 3 / 5, "exact": 1 / 5}
    assert scores == {"rows": 8, "valid": 4 / 8, "right_name": 4 / 8, "exact": 2 / 8}


@pytest.fixture(scope="module")
def caller(tmp_path_factory, chat_run):
    """A model of ours that has learned one call, and what to say about its result."""
    folder = tmp_path_factory.mktemp("caller")
    read(folder / "a.jsonl", {"messages": WHOLE, "tools": TOOLS})
    changes = {
        "device": "cpu",
        "precision": "fp32",
        "sft.lr": 0.02,
        "sft.batch_size": 1,
        "sft.replay": 0,
        "sft.eval_every": 999,
    }
    flags = "--init", chat_run / "pretrain/best.ckpt", "--chat", folder / "a.jsonl", "--steps", 200
    command("fit", "--stage", "sft", "--run-dir", folder / "run", *flags, *sets(changes))
    return folder


def test_a_bundle_calls_a_tool_and_takes_its_result(caller, chat_run):
    command("export", "--run-dir", caller / "run", "--out", caller / "bundle")
    assert (caller / "bundle/tokenizer.json").read_bytes() == (chat_run / "data/tokenizer/tokenizer.json").read_bytes()
    (caller / "tools.json").write_text(json.dumps(TOOLS))
    flags = "--prompt", ASKED["content"], "--tools-json", caller / "tools.json", "--max-new-tokens", 100
    result = json.loads(python(caller / "bundle/inference.py", *flags).out)
    assert (result["tool_calls"], result["malformed_tool_calls"]) == (calling('{"city": "Oslo"}')["tool_calls"], [])

    model, tokenizer = load_bundle(caller / "bundle")
    messages = [ASKED, {"role": "assistant", "content": None, "tool_calls": result["tool_calls"]}, RESULT]
    result = generate(model, tokenizer, messages, 20, tools=TOOLS)
    assert (result["output_text_for_scoring"], result["tool_calls"]) == ("It rains.", [])
    for turns, tools, complaint in [
        ([ASKED, ANSWERED, RESULT], TOOLS, "message 2 has role 'tool', so it must follow a call"),
        ([ASKED, calling("{"), RESULT], TOOLS, "message 1: each of tool_calls"),
        ([ASKED, OSLO, RESULT, RESULT, ASKED], TOOLS, "message 4 has role 'user' where 'assistant' is due"),
        ([ASKED], [WEATHER], "tools must be a JSON array"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            generate(model, tokenizer, turns, 8, tools=tools)
    for chats in (None, caller / "a.jsonl"):
        scores = api.evaluate(model=caller / "run", chat=chats)["chat_trained_on"]["tool_calls"]
        assert scores["valid"] == scores["right_name"] == scores["exact"] == 1


def test_a_model_without_tool_turns_keeps_its_rules(bundle):
    model, tokenizer = load_bundle(bundle)
    assert "tools" not in read_json(bundle / "special_tokens_map.json")["chat_format"]
    assert "tool_calls" not in generate(model, tokenizer, [ASKED], 2)
    with pytest.raises(ValueError, match=r"^Each message must contain only role and content$"):
        generate(model, tokenizer, [ASKED, OSLO, RESULT])
    with pytest.raises(ValueError, match="has no tool turns"):
        generate(model, tokenizer, [ASKED], tools=TOOLS)


@pytest.mark.llama_cpp
def test_the_openai_client_gets_the_call_from_llama_server(caller):
    from openai import OpenAI

    command("export", "--run-dir", caller / "run", "--format", "gguf", "--out", caller / "gguf")
    with serving(caller / "gguf", "--jinja", *F32_ATTENTION) as server:
        ask = OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none").chat.completions.create
        answer = ask(model="m", messages=[ASKED], tools=TOOLS, temperature=0).choices[0]
        (call,) = answer.message.tool_calls
        assert (answer.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        messages = [ASKED, answer.message, RESULT | {"tool_call_id": call.id}]
        assert ask(model="m", messages=messages, tools=TOOLS, temperature=0).choices[0].message.content == "It rains."
