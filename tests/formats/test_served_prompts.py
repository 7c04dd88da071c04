"""Ollama, llama.cpp and Transformers give an exported model the prompts that it trained on."""

import json
from importlib.metadata import distribution

import gguf
import llama_cpp
import ollama
import pytest
from helpers import chat, command, open_model, read_json, sets
from tiny_transformers import CHATML, CHATML_TOKENS, GEMMA, INST, byte_level, save_model
from transformers import AutoTokenizer

PROPERTIES = {
    "town": {"type": "string", "description": 'Such as "Zürich": <north>, & so on \\'},
    "days": {"type": "integer"},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["town", "days"]}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "description": "Rain, or not", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}},
]
SYSTEM, ASKED = {"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": " Rain in Oslo?\n"}
RESULT = {"role": "tool", "content": "yes"}
ANSWERED = {"role": "assistant", "content": "It rains.", "reasoning_content": "Tell them."}
OSLO = {"town": "Oslo", "days": 2}
SHORT_TRAINING = {"device": "cpu", "precision": "fp32", "sft.replay": 0, "sft.batch_size": 1, "sft.sample_tokens": 1}


def calling(*arguments, **more):
    calls = [{"type": "function", "function": {"name": "forecast", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


CHATS = [
    [ASKED],
    [SYSTEM, ASKED, calling(OSLO, {"town": "<é>", "days": 1.5, "unit": None}, content="Wait"), RESULT, RESULT],
    [ASKED, calling(OSLO, reasoning_content="Look it up."), RESULT],
    [ASKED, calling(OSLO, reasoning_content="Look it up."), RESULT, ANSWERED, ASKED],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama.serving(tmp_path_factory.mktemp("ollama")) as started:
        yield started


def published(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def for_ollama(messages):
    return [{key.replace("reasoning_content", "thinking"): value for key, value in turn.items()} for turn in messages]


def fine_tuned(folder, row, steps=1, **changes):
    """The last checkpoint of the model in `folder / "start"`, after training on one row."""
    (folder / "chats.jsonl").write_text(json.dumps(row) + "\n")
    flags = "--init", folder / "start", "--chat", folder / "chats.jsonl", "--steps", steps
    settings = SHORT_TRAINING | {"sft.seq_len": 2048, "sft.eval_every": 999} | changes
    command("fit", "--stage", "sft", "--run-dir", folder / "run", *flags, *sets(settings))
    return folder / "run/sft/last.ckpt"


def exported(model, kind, folder):
    command("export", "--model", model, "--format", kind, "--out", folder / kind)
    return folder / kind


def save_start(folder, template, special=CHATML_TOKENS, tokens=None, **config):
    tokenizer = byte_level(special, plain=["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return save_model(folder / "start", "llama", tokenizer, template, tokens, max_position_embeddings=4096, **config)


def trained_prompt(saved, messages, tools):
    chat_format = saved.tokenizer.chat_format
    ids = chat_format.encode_prompt([*messages[:-1], messages[-1] | {"tools": tools}], saved.tokenizer.encode)
    return saved.tokenizer.runtime.decode(ids, skip_special_tokens=False)


@pytest.mark.ollama
@pytest.mark.llama_cpp
@pytest.mark.parametrize("variant", ["unigram-tied-plain-full", "bpe-untied-plain-full"])
def test_a_model_that_was_only_pretrained_continues_text_with_sampling(server, trained_variants, variant, tmp_path):
    folder, text = exported(trained_variants[variant], "gguf", tmp_path), "The value of the"
    tokenizer = open_model(str(trained_variants[variant])).tokenizer
    document = [tokenizer.chat_format.document_start, *tokenizer.encode(text)]
    server.create(folder)
    answers = [server.chat(chat("Earlier", "text", text), 12) for _ in range(4)]
    assert {answer["prompt_eval_count"] for answer in answers} == {len(document)}
    assert len({answer["message"]["content"] for answer in answers}) > 1
    assert "num_predict" in server.post("/api/show", model="mine")["parameters"]
    with llama_cpp.serving(folder) as llama:
        assert llama.prompt_ids(chat(text)) == document
        assert llama.post("/props")["default_generation_settings"]["params"]["temperature"] == pytest.approx(0.8)


def test_an_imported_base_model_stops_where_a_document_ends(tmp_path):
    start = save_start(tmp_path, None, tokens={"eos_token": "<|endoftext|>"})
    fields = gguf.GGUFReader(exported(start, "gguf", tmp_path) / "model.gguf").fields
    assert fields["tokenizer.ggml.eos_token_id"].contents() == CHATML_TOKENS.index("<|endoftext|>")
    assert "<|im_start|>" not in fields["tokenizer.chat_template"].contents()
    assert "do_sample=True" in (exported(start, "transformers", tmp_path) / "README.md").read_text()


@pytest.mark.ollama
@pytest.mark.parametrize("name", ["qwen3", "gemma", "mistral"])
def test_chats_with_tools_and_thoughts_get_the_prompts_of_training(server, name, tmp_path):
    if name == "qwen3":
        model = save_start(tmp_path, published(name))
    else:
        special = ["<s>", "</s>", "<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"]
        template, stop = (GEMMA, "<end_of_turn>") if name == "gemma" else (INST, "</s>")
        save_start(tmp_path, template, special, {"bos_token": "<s>", "eos_token": stop})
        model = fine_tuned(tmp_path, {"messages": [ASKED, calling(OSLO)], "tools": TOOLS})
    saved, theirs = open_model(str(model)), AutoTokenizer.from_pretrained(exported(model, "transformers", tmp_path))
    server.create(exported(model, "gguf", tmp_path))
    for messages, tools in [*((messages, TOOLS) for messages in CHATS), ([SYSTEM, ASKED, ANSWERED, ASKED], None)]:
        expected = trained_prompt(saved, messages, tools)
        assert theirs.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False) == expected
        assert server.prompt(for_ollama(messages), tools=tools) == expected.removeprefix("<s>")  # it adds that


@pytest.mark.ollama
@pytest.mark.llama_cpp
def test_thoughts_and_calls_come_apart_from_the_answer(server, tmp_path):
    save_start(tmp_path, published("qwen3"))
    function = {"name": "forecast", "description": "Rain", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    (asked,) = chat("Rain?")
    messages = [asked, calling({}, reasoning_content="Look."), RESULT, ANSWERED]
    model = fine_tuned(tmp_path, {"messages": messages, "tools": tools}, 150, **{"sft.lr": 0.02})
    server.create(folder := exported(model, "gguf", tmp_path))
    call = server.chat([asked], 80, tools=tools)["message"]
    assert (call["thinking"].strip(), call["content"]) == ("Look.", "")
    assert [each["function"]["name"] for each in call["tool_calls"]] == ["forecast"]
    answer = server.chat([asked, call, RESULT], 80, tools=tools)["message"]
    assert (answer["thinking"].strip(), answer["content"]) == ("Tell them.", "It rains.")
    assert server.prompt([ASKED], think=False).endswith("assistant\n<think>\n\n</think>\n\n")

    with llama_cpp.serving(folder, "--ctx-size", "2048", *llama_cpp.F32_ATTENTION) as llama:
        answer = llama.post("/v1/chat/completions", messages=messages[:3], tools=tools, max_tokens=80)
    answer = answer["choices"][0]["message"]
    assert (answer["reasoning_content"].strip(), answer["content"]) == ("Tell them.", "It rains.")


LLAMA3_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"]
OWN_WORDING = "{% for tool in tools or [] %}Use {{ tool.function.name }}.\n{% endfor %}"


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("name", "system"), [("llama3_1", []), ("llama3_2", [{"role": "system", "content": "It's"}])])
def test_a_model_keeps_its_own_wording_of_tools_through_sft_and_export(name, system, tmp_path):
    tokens = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    start = save_start(tmp_path, published(name), LLAMA3_TOKENS, tokens, eos_token_id=[3, 4])
    model = fine_tuned(tmp_path, {"messages": [*system, *chat("Hello", "Ahoy.")]})
    folder = exported(model, "transformers", tmp_path)
    assert read_json(folder / "generation_config.json")["eos_token_id"] == [3, 4]
    again = exported(folder, "transformers", tmp_path / "again")
    assert (again / "chat_template.jinja").read_text() == (folder / "chat_template.jinja").read_text()

    original, ours = map(AutoTokenizer.from_pretrained, (start, folder))
    options = {"add_generation_prompt": True, "tokenize": False}
    assert ours.apply_chat_template([ASKED], **options) == trained_prompt(open_model(str(model)), [ASKED], None)
    messages = [ASKED, calling(OSLO), RESULT]
    expected = original.apply_chat_template([*system, *messages], TOOLS, date_string="26 Jul 2024", **options)
    assert ours.apply_chat_template(messages, TOOLS, **options) == expected
    with llama_cpp.serving(exported(model, "gguf", tmp_path)) as llama:
        prompt = llama.post("/apply-template", messages=messages, tools=TOOLS[:1])["prompt"]
    assert tokens["bos_token"] + prompt == ours.apply_chat_template(messages, TOOLS[:1], **options)
    assert "Older ones refuse a request with tools" in (tmp_path / "gguf/README.md").read_text()


def test_a_separate_template_for_tools_survives_an_export(tmp_path):
    start = save_start(tmp_path, {"default": CHATML, "tool_use": OWN_WORDING + CHATML})
    original, ours = map(AutoTokenizer.from_pretrained, (start, exported(start, "transformers", tmp_path)))
    for tools in (TOOLS, None):
        assert ours.apply_chat_template([ASKED], tools) == original.apply_chat_template([ASKED], tools)
