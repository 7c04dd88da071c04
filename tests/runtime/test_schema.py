"""Answers that are held to a JSON schema. Random models try everything, and `jsonschema` is the judge."""

import json
import math

import jsonschema
import pytest
import torch
from helpers import Answer, Decoder, chat, command, open_model, python
from tiny_transformers import CHATML, byte_level, gemma_like, save_model, sentencepiece_like
from tokenizers import decoders

from niels_gpt import api
from niels_gpt.runtime.request import RequestBuilder, encode_choices

PROPERTIES = {
    "name": {"type": "string", "description": "Who asks"},
    'größe "x"': {"type": ["number", "null"]},
    "count": {"type": "integer"},
    "team": {"type": "string", "enum": ["a", "ab", "é🙂", 'q"', None]},
    "urgent": {"anyOf": [{"type": "boolean"}, {"const": 1.5}]},
    "tags": {"type": "array", "items": {"enum": ["x", 1, 12, None]}},
    "sizes": {"type": "array", "items": {"type": "number"}},
    "notes": {"type": "array", "items": {"type": "string"}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES], "additionalProperties": False}
SMALL = {"properties": {"the team": {"enum": ["billing", "repair"]}, "is it urgent": {"type": "boolean"}}}
LLAMA_2 = "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} "
LLAMA_2 += "{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
GEMMA = CHATML.replace("<|im_start|>", "<start_of_turn>").replace("<|im_end|>", "<end_of_turn>")


def with_decoder(tokenizer):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


MODELS = {
    "byte_level": lambda: {"tokenizer": byte_level(), "padding": 7},
    "sentencepiece": lambda: {
        "tokenizer": with_decoder(sentencepiece_like()),
        "template": LLAMA_2,
        "tokens": {"bos_token": "<s>", "eos_token": "</s>"},
    },
    "sliding_window": lambda: {
        "kind": "gemma3_text",
        "tokenizer": gemma_like(),
        "template": GEMMA,
        "tokens": {"bos_token": "<bos>", "eos_token": "<end_of_turn>"},
        "sliding_window": 8,
    },
    "other_family": lambda: {"kind": "phi"},
}


@pytest.fixture(scope="module", params=[*MODELS, "native"])
def model(request, tmp_path_factory, chat_run):
    if request.param == "native":
        return api.load(chat_run, device="cpu")
    return api.load(save_model(tmp_path_factory.mktemp("random"), **MODELS[request.param]()), device="cpu")


def test_every_answer_fits_or_is_reported_as_cut_off(model):
    found = model.generate(["Hi"] * 16, schema=SCHEMA, temperature=30, seed=0, cap=450, confidence=True)
    whole = [each for each in found if each["stop_reason"] == "eos"]
    for each in whole:
        jsonschema.validate(json.loads(each["output_text_for_scoring"]), SCHEMA)
        assert each["constrained_decoding"] and "\ufffd" not in each["output_text_for_scoring"]
    assert len(whole) >= 3
    for cap in (1, 3):
        cut = model.generate("Hi", schema=SMALL, cap=cap, confidence=True)
        assert (cut["stop_reason"], len(cut["generated_token_ids"])) == ("max_new_tokens", cap)
        assert set(cut["field_confidence"].values()) == {0}


@torch.no_grad()
def test_a_batch_with_forced_tokens_has_the_models_own_probabilities(model):
    prompts = ["Hi", "Ho", "A longer prompt than those", "1 2 3"]
    found = model.generate(prompts, schema=SMALL, temperature=2, seed=1, logprobs=True, confidence=True)
    for each in found:
        prompt, ids, logprobs = each["prompt_token_ids"], each["generated_token_ids"], torch.tensor(each["logprobs"])
        plain = model.model(torch.tensor([prompt + ids]))[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
        chosen = logprobs != 0
        assert chosen[:-1].sum() < len(ids) - 4
        assert torch.allclose(logprobs[chosen], plain[chosen], atol=1e-3)
        assert each["confidence"] <= math.prod(each["field_confidence"].values()) < 0.01  # It was overruled.
    streamed = "".join(model.stream(prompts[0], schema=SMALL, temperature=2, seed=1))
    assert streamed == found[0]["output_text_for_scoring"]


@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"indent": 2, "ensure_ascii": False}])
def test_an_answer_keeps_the_ids_that_training_saw(model, layout):
    values = ['the "é"\n', -0.25, 0, "é🙂", 1.5, [1, 12, None], [20, 0.5, 1e-07], ["", "b"]]
    (due,) = encode_choices(model.tokenizer, [json.dumps(dict(zip(PROPERTIES, values, strict=True)), **layout)])
    config = model.model.config
    answer, steps = Answer(RequestBuilder(config, model.tokenizer, schema=SCHEMA).chat(chat("Hi"))), 0
    while not answer.done:
        answer.add((torch.arange(config.vocab_size) == due[len(answer.ids)]).float().numpy())
        steps += 1
    assert tuple(answer.ids) == due and steps < len(due) - 15


def test_forced_tokens_take_no_pass_of_their_own_unless_shapes_are_fixed(chat_run):
    saved, runs = open_model(str(chat_run)), []
    builder = RequestBuilder(saved.model.config, saved.tokenizer.runtime, schema=SMALL, logprobs=True)
    for static_shapes in (False, True):
        decoder, answers = Decoder(saved.model, None), [Answer(builder.chat(chat(text))) for text in ("a", "Hello b")]
        decoder.static_shapes = static_shapes
        runs.append((len(list(decoder.run(answers))), [answer.ids for answer in answers]))
    assert runs[0][1] == runs[1][1] and runs[0][0] < runs[1][0] - 8


def test_a_richer_schema_is_refused(chat_run):
    model = api.load(chat_run)
    values = [
        *({"type": "string", "pattern": "a"}, {"type": "object"}, {"$ref": "#/x"}, {}, True, {"enum": [[1]]}),
        *({"type": "array", "items": {"type": "array"}}, {"type": "string", "anyOf": []}, {"type": [[]]}),
    ]
    for schema in [[], {"type": "array"}, SMALL | {"required": ["z"]}, *({"properties": {"a": v}} for v in values)]:
        with pytest.raises(ValueError, match="llama-server"):
            model.generate("Hi", schema=schema)
    for options in ({"stop": "}"}, {"choices": ["a"]}):
        with pytest.raises(ValueError, match="without stop and choices"):
            model.generate("Hi", schema=SMALL, **options)


def test_the_commands_take_a_file(bundle, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps(SMALL))
    said = json.loads(python(bundle / "inference.py", "--prompt", "Hello", "--json-schema", file).out)
    jsonschema.validate(json.loads(text := said["output_text_for_scoring"]), SMALL)
    assert command("generate", "--model", bundle, "--greedy", "--json-schema", file, "Hello").out.strip() == text
    (tmp_path / "in.csv").write_text("prompt\nHello\n")
    flags = "--model", bundle, "--input", tmp_path / "in.csv", "--out", tmp_path / "out.jsonl", "--json-schema", file
    command("predict", *flags)
    assert json.loads((tmp_path / "out.jsonl").read_text())["prediction.the team"] == json.loads(text)["the team"]


def test_a_schema_that_is_edited_between_requests_is_compiled_again(chat_run):
    loaded, schema = api.load(chat_run), {"properties": {"size": {"enum": [1]}}}
    for size in (1, 2, 2):
        schema["properties"]["size"]["enum"] = [size]
        assert json.loads(loaded.generate("Hello", schema=schema, cap=40)) == {"size": size}
