"""What the model is really taught by tables and public layouts, as `prepare --show` prints it."""

import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import chat, command, read_json, read_lines, sets

from niels_gpt import api

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": SCHEMA}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
TAGGED_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
ASKED, ANSWERED = chat("Rain in Oslo?", "It rains.")


def calling(*calls):
    return {"role": "assistant", "tool_calls": [{"id": f"c{at}", "function": call} for at, call in enumerate(calls)]}


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def write(path, data):
    if isinstance(data, pa.Table):
        pq.write_table(data, path := path.with_suffix(".parquet"))
    elif isinstance(data, openpyxl.Workbook):
        data.save(path := path.with_suffix(".xlsx"))
    elif isinstance(data, str):
        (path := path.with_suffix(".csv")).write_text(data)
    else:
        rows = data if isinstance(data, list) else [data]
        (path := path.with_suffix(".jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def prepare(chat_run, tmp_path_factory):
    """Return the first training example of the data, with its supervised text in brackets, or else the refusal."""

    def prepare(data, *flags, stage="sft", code=0):
        folder = tmp_path_factory.mktemp("layout")
        source = "--chat" if stage == "sft" else "--preferences", write(folder / "rows", data)
        options = sets({f"{stage}.seq_len": 512, "sft.replay": 0, "device": "cpu", "precision": "fp32"})
        start = "--stage", stage, "--init", chat_run, "--run-dir", folder / "run"
        done = command("prepare", *start, *source, *flags, *options, "--show", 1, code=code)
        return done.err if code else done.out.partition("supervised text is in ⟦⟧\n")[2].strip()

    return prepare


@pytest.mark.parametrize(
    "answer",
    [["Ida", "Max"], [], {"to": "Ida", "text": "Hello"}, [{"type": "name", "text": "Ida"}], [{"from": 1, "value": 2}]],
)
def test_a_list_or_an_object_is_the_whole_answer(prepare, answer):
    assert f"⟦{json.dumps(answer)}[EOS]⟧" in prepare({"input": "Ida wrote to Max", "output": answer})


def test_an_object_is_the_whole_prompt(prepare):
    assert '{"text": "Hi", "to": "fr"}' in prepare({"input": {"text": "Hi", "to": "fr"}, "output": "Salut"})


def test_several_answer_columns_are_one_object_in_any_format(prepare):
    row = {"Mail": "Send 3", "Team": "sales", "n": 3, "zip": "007", "rush": True, "tags": ["a"], "note": None}
    flags = [part for name in list(row)[1:] for part in ("--answer-column", name)]
    shown = prepare(row, *flags)
    assert '⟦{"Team": "sales", "n": 3, "zip": "007", "rush": true, "tags": ["a"], "note": null}[EOS]⟧' in shown
    assert prepare("mail,team,n,zip,rush,tags,note\nSend 3,sales,3,007,TRUE,['a'],\n", *flags) == shown


def test_a_model_remembers_several_answer_columns(chat_run, tmp_path):
    rows = [{"mail": f"Send {n} {word}", "item": word, "count": n} for n in range(4) for word in ("cups", "pens")]
    table, run = write(tmp_path / "orders", rows), tmp_path / "run"
    options = {"device": "cpu", "precision": "fp32", "sft.replay": 0, "sft.seq_len": 64, "sft.sample_tokens": 1}
    flags = {"stage": "sft", "init": chat_run, "chat": table, "run_dir": run, "steps": 1, "overrides": options}
    api.fit(answer_column=["item", "count"], **flags)
    bundle = api.export(model=run / "sft" / "last.ckpt", out=tmp_path / "bundle")
    test = write(tmp_path / "test", "count,mail,item,shop\n9,Send 9 hats,hats,Oslo\n")
    api.evaluate(model=bundle, chat=test, predictions=tmp_path / "remembered.jsonl")
    assert '{"item": "hats", "count": 9}' in read_lines(tmp_path / "remembered.jsonl")[0].values()
    named = "--answer-column", "shop", "--answer-column", "item", "--predictions", tmp_path / "named.jsonl"
    command("evaluate", "--model", bundle, "--chat", test, *named)
    assert '{"shop": "Oslo", "item": "hats"}' in read_lines(tmp_path / "named.jsonl")[0].values()
    stored = read_json(run / "sft" / "resolved_settings.json")["sft"]["sources"]["orders"]
    assert stored["answer_column"] == ["item", "count"]


def test_one_answer_column_is_the_same_setting_however_it_is_given(tmp_path):
    flags = {"chat": write(tmp_path / "a", "q,team\nHi,sales\n"), "run_dir": tmp_path / "run"}
    as_stored = api.load_settings(**flags, overrides={"sft.sources.a.answer_column": "team"})
    assert api.load_settings(**flags, answer_column=["team"]) == as_stored
    assert as_stored.sft.sources["a"].answer_column == "team"


def test_the_named_columns_choose_the_sheet(prepare):
    book = openpyxl.Workbook()
    for title, rows in {"Staff": ["name phone", "Ida 123"], "Orders": ["mail item n", "Hats! hat 2"]}.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row.split())
    assert '⟦{"item": "hat", "n": 2}[EOS]⟧' in prepare(book, "--answer-column", "item", "--answer-column", "n")


LABELS_FIRST = "Desk,Mail\n" + "".join(f"{'abc'[n % 3]},parcel {n} has not come\n" for n in range(9))
PICTURES = {"images": ["a.png"]}


@pytest.mark.parametrize(
    ("data", "flags", "said"),
    [
        (LABELS_FIRST, (), "--prompt-column 'mail' --answer-column 'desk'"),
        ({"id": 1, "question": [[ASKED]], "function": [WEATHER["function"]]}, (), "has no answers"),
        ({"question": "Rain?", "tools": [WEATHER]}, ("--prompt-column", "question"), "has no answers"),
        ({"messages": [ASKED, ANSWERED]} | PICTURES, (), "pictures or recordings under 'images'"),
        ("image,label\na.png,cat\n", (), "--prompt-column"),
        ({"prompt": "<s>[INST] Rain? [/INST]", "completion": "Yes."}, (), "markers of a chat template"),
        ({"prompt": "Rain?", "completion": "Go away.", "label": 0}, (), "write true and false"),
        ("instruction,input,output\nTranslate,Hi,Salut\n", ("--answer-column", "output"), "--prompt-column"),
    ],
)
def test_chats_that_would_teach_something_else_are_refused(prepare, data, flags, said):
    assert said in prepare(data, *flags, code=2)


def test_a_log_may_return_to_a_chat_much_later(prepare):
    lines = ["1,user,Rain?", *(f"{n},user,Hello?" for n in range(2, 30)), "1,assistant,Yes."]
    assert "Rain?<|assistant|>⟦Yes.[EOS]⟧" in prepare("\n".join(["chat_id,role,content", *lines]))


def test_text_parts_may_be_under_value(prepare):
    turns = [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in (ASKED, ANSWERED)]
    assert "Rain in Oslo?<|assistant|>⟦It rains.[EOS]⟧" in prepare({"messages": turns})


def test_public_layouts_of_a_call_teach_the_same(prepare):
    expected = prepare({"messages": [ASKED, calling(CALL)], "tools": [WEATHER]})
    assert f"⟦{TAGGED_CALL}[EOS]⟧" in expected
    question, tools = ("human", ASKED["content"]), json.dumps([WEATHER])
    hermes = sharegpt(("system", f"<tools>\n{tools}\n</tools>"), question, ("gpt", TAGGED_CALL))
    thought = sharegpt(question, ("function_call", f"<think>\nAsk.\n</think>\n\n{json.dumps(CALL)}"))
    padded_schema = SCHEMA | {"properties": {"city": {"type": "string", "default": None}, "day": None}}
    padded_tool = WEATHER | {"function": WEATHER["function"] | {"parameters": padded_schema}}
    padded_call = calling(CALL | {"arguments": {"city": "Oslo", "day": None}})
    json_typed = pa.StructArray.from_arrays(
        [pa.array(["function"]), pa.array([json.dumps(WEATHER["function"])], pa.json_())], ["type", "function"]
    )
    layouts = {
        "xLAM": {"query": ASKED["content"], "answers": json.dumps([CALL]), "tools": tools},
        "Hermes": {"conversations": hermes, "tools": tools},
        "Hermes without a column of tools": {"conversations": hermes},
        "a thought before the call": {"conversations": thought, "tools": tools},
        "padded with nulls": {"messages": [ASKED | {"tool_calls": None}, padded_call], "tools": [padded_tool]},
        "Arrow's JSON type": pa.table({"messages": [json.dumps([ASKED, calling(CALL)])], "tools": json_typed}),
    }
    assert {name: prepare(data) for name, data in layouts.items()} == dict.fromkeys(layouts, expected)


def test_a_null_that_the_schema_allows_is_kept(prepare):
    schema = {"properties": {"to": {"type": ["string", "null"]}}, "required": ["to"]}
    row = {"messages": [ASKED, calling({"name": "assign", "arguments": {"to": None}})]}
    table = pa.Table.from_pylist([row | {"tools": [{"name": "assign", "parameters": schema}]}])
    assert '"arguments": {"to": null}' in prepare(table)


def test_results_follow_their_calls(prepare):
    both = calling(CALL, CALL | {"arguments": {"city": "Rome"}})
    results = [{"role": "tool", "tool_call_id": f"c{at}", "content": text} for at, text in enumerate(["rain", "sun"])]
    expected = prepare({"messages": [ASKED, both, *results[::-1], ANSWERED]})
    assert expected.index("\nrain\n") < expected.index("\nsun\n")
    tagged = "<tool_response>\nrain\n</tool_response>\n<tool_response>\nsun\n</tool_response>"
    assert prepare({"messages": [ASKED, both, {"role": "tool", "content": tagged}, ANSWERED]}) == expected
    assert "lacks its call or its answer" in prepare({"messages": [ASKED, both, results[1], ANSWERED]}, code=2)


@pytest.mark.parametrize("prompt", [chat("Rain?", "Oslo is"), "\n\nHuman: Rain?\n\nAssistant: Oslo is"])
def test_both_answers_of_a_pair_go_on_from_a_begun_one(prepare, prompt):
    shown = prepare({"prompt": prompt, "chosen": " wet.", "rejected": " dry."}, stage="dpo")
    assert "Oslo is wet." in shown and "Oslo is dry." in shown


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n"}, "markers of a chat template"),
        ({"prompt": "Rain?", "chosen": "Yes.<|eot_id|>"}, "markers of a chat template"),
        ({"prompt": "What is this?"} | PICTURES, "pictures or recordings"),
    ],
)
def test_pairs_that_would_teach_something_else_are_refused(prepare, row, said):
    assert said in prepare({"chosen": "Yes.", "rejected": "No."} | row, stage="dpo", code=2)
