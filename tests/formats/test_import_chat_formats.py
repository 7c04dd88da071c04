"""Importing tokenizers and chat templates, against Transformers' `apply_chat_template`."""

import re
import sys

import pytest
import torch
from gguf_models import AWKWARD, own_tokenizer, random_model, with_default_system
from helpers import (
    UserError,
    chat,
    command,
    export_bundle,
    export_transformers,
    generate,
    load_bundle,
    open_model,
    read_lines,
    sets,
    write_chats,
)
from tiny_transformers import (
    CHATML,
    CHATML_TOKENS,
    CHATS,
    GEMMA,
    INST,
    TEXTS,
    THINKING,
    byte_level,
    edit_json,
    gemma_like,
    load_model,
    logit_gap,
    our_prompt,
    save_model,
    sentencepiece_like,
    their_prompt,
)
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

from niels_gpt import api
from niels_gpt.training.chat import init_stop_token

DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    '{% raw %}It\'s "{{ 7 * 7 }}" {% if %} \\n {# é #}{% endraw %}<|im_end|>\n{% endif %}' + CHATML
)
# Like those of Qwen3-Thinking and of DeepSeek-R1's distills: a prompt opens a thought.
OPEN_THOUGHT = THINKING.replace("enable_thinking is false", "true").replace("\\n</think>\\n\\n' }}", "' }}")
# Like Llama 3.1's: turns are trimmed, and the system turn is there even when it is empty.
HEADERS = """{{ bos_token }}<|head|>system<|body|>{{ '\\n\\nDate: 1 May\\n\\n' }}
{%- if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}<|eot|>
{%- for m in messages if m.role != 'system' %}<|head|>{{ m.role }}<|body|>{{ '\\n\\n' ~ m.content | trim }}<|eot|>
{%- endfor %}<|head|>assistant<|body|>{{ '\\n\\n' }}"""
# Like TinyLlama's: the roles are plain text.
TEXT_ROLES = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
LLAMA2_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def llama2(folder, template, **settings):
    save_model(folder, tokenizer=sentencepiece_like(), template=template, tokens=LLAMA2_TOKENS)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    return folder


def llama3(folder):
    tokenizer = byte_level(["<|begin|>", "<|end_of_text|>", "<|head|>", "<|body|>", "<|eot|>"], bos="<|begin|>")
    tokens = {"bos_token": "<|begin|>", "eos_token": "<|eot|>"}
    return save_model(folder, tokenizer=tokenizer, template=HEADERS, tokens=tokens)


def gemma(folder, template):
    tokens = {"bos_token": "<bos>", "eos_token": "<end_of_turn>"}
    return save_model(folder, tokenizer=gemma_like(), template=template, tokens=tokens)


def thinking(folder, template):
    tokenizer = byte_level([*CHATML_TOKENS, "<think>"], plain=["</think>"])
    lines = pre_tokenizers.Split(Regex("\n+"), "isolated")  # as in Qwen's, a word takes no line end with it
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([lines, tokenizer.pre_tokenizer])
    return save_model(folder, "qwen3", tokenizer, template)


def template_in_config(folder, template):
    edit_json(save_model(folder, template=None) / "tokenizer_config.json", chat_template=template)
    return folder


FOLDERS = {
    "default-system": lambda folder: template_in_config(folder, DEFAULT_SYSTEM),
    "named-templates": lambda folder: template_in_config(
        folder, [{"name": "tool_use", "template": "no"}, {"name": "default", "template": CHATML}]
    ),
    "qwen3": lambda folder: thinking(folder, THINKING),
    "open-thought": lambda folder: thinking(folder, OPEN_THOUGHT.replace(".lstrip('\\n')", "")),
    "gemma3": lambda folder: gemma(folder, GEMMA),
    "mistral": lambda folder: llama2(folder, INST, legacy=False),
    "llama3": llama3,
    "space-before-the-first-text": lambda folder: llama2(folder, TEXT_ROLES, legacy=False),
    "space-before-every-text": lambda folder: llama2(folder, TEXT_ROLES, legacy=True),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_prompts_are_those_of_transformers_and_survive_an_export(tmp_path, name):
    folder = FOLDERS[name](tmp_path / "in")
    saved = open_model(str(folder))
    export_transformers(saved, tmp_path / "out")
    theirs, exported = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(tmp_path / "out")
    for turns in CHATS:
        assert our_prompt(saved, turns) == their_prompt(theirs, turns) == their_prompt(exported, turns)
    for text in TEXTS:
        assert saved.tokenizer.encode(text) == theirs.encode(text, add_special_tokens=False)
        assert exported.encode(text) == theirs.encode(text)
    assert saved.tokenizer.chat_format.stop_id == theirs.eos_token_id
    assert saved.untrained_ids == []


@pytest.mark.parametrize("name", ["unigram", "bpe", "qwen3", "llama3", "space-before-the-first-text"])
def test_a_default_system_turn_survives_every_export_and_import(tmp_path, name):
    tokenizer = open_model(str(FOLDERS[name](tmp_path / "in"))).tokenizer if name in FOLDERS else own_tokenizer(name)
    saved = random_model(with_default_system(tokenizer, AWKWARD))
    export_bundle(saved, tmp_path / "bundle")
    command("export", "--model", tmp_path / "bundle", "--format", "transformers", "--out", tmp_path / "out")
    exported, back = AutoTokenizer.from_pretrained(tmp_path / "out"), open_model(str(tmp_path / "out"))
    assert back.tokenizer.chat_format.default_system == AWKWARD
    assert (back.tokenizer == saved.tokenizer) or name in FOLDERS
    for turns in CHATS:
        assert our_prompt(saved, turns) == their_prompt(exported, turns) == our_prompt(back, turns)


def test_a_template_that_rejects_a_system_turn_gets_it_in_the_first_user_turn(tmp_path):
    rejecting = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + GEMMA
    saved, theirs = open_model(str(gemma(tmp_path, rejecting))), AutoTokenizer.from_pretrained(tmp_path)
    turns = chat("Hi", "Hello", "Bye")
    assert our_prompt(saved, turns) == their_prompt(theirs, turns)
    joined = chat("Be kind.\n\nHi", "Hello", "Bye")
    assert our_prompt(saved, [{"role": "system", "content": "Be kind."}, *turns]) == their_prompt(theirs, joined)


@pytest.mark.parametrize(
    ("template", "switch", "plain", "with_thought"),
    [
        (THINKING, "null", "⟦Yes", "⟦<think>\nHm</think>Yes"),
        (THINKING, "false", "<think>\n\n</think>\n\n⟦Yes", "⟦<think>\nHm</think>Yes"),
        (OPEN_THOUGHT, "null", "<think>\n⟦</think>\n\nYes", "⟦<think>\nHm</think>Yes"),
    ],
    ids=["default", "off", "open"],
)
def test_an_answer_is_trained_as_it_will_follow_a_prompt(tmp_path, template, switch, plain, with_thought):
    rows = [chat(f"Q{number}", "Yes", "Why?", "<think>\nHm</think>Yes") for number in range(8)]
    flags = "--config", "finetune", "--run-dir", tmp_path / "run", "--init", thinking(tmp_path / "in", template)
    flags += "--chat", write_chats(tmp_path / "chats.jsonl", rows), *sets({"enable_thinking": switch})
    shown = command("prepare", *flags, "--show", 1).out
    assert f"assistant\n{plain}<|im_end|>⟧" in shown and f"assistant\n{with_thought}<|im_end|>⟧" in shown
    options = {} if switch == "null" else {"enable_thinking": False}
    saved, theirs = open_model(str(tmp_path / "in"), **options), AutoTokenizer.from_pretrained(tmp_path / "in")
    assert all(our_prompt(saved, turns) == their_prompt(theirs, turns, **options) for turns in CHATS)


@pytest.mark.parametrize(("template", "switch"), [(THINKING, "false"), (OPEN_THOUGHT, "null")], ids=["off", "open"])
def test_prompts_and_labels_are_shown_and_graded_without_the_templates_thought(tmp_path, template, switch):
    file = write_chats(tmp_path / "chats.jsonl", [chat(f"Q{number}", "Yes") for number in range(60)])
    flags = "--config", "finetune", "--run-dir", tmp_path / "run", "--init", thinking(tmp_path / "in", template)
    settings = {"device": "cpu", "enable_thinking": switch, "sft.sample_tokens": 1, "sft.eval_every": 40}
    settings |= {"sft.lr": 0.01, "sft.replay": 0, "sft.lora_rank": "null", "sft.max_repeats": 20}  # to learn the answer
    command("fit", *flags, "--chat", file, "--steps", 40, *sets(settings))
    assert all(re.fullmatch(r"Q\d+", line["prompt"]) for line in read_lines(tmp_path / "run/sft/samples.jsonl"))
    assert api.evaluate(model=tmp_path / "run", chat=file, limit=4)["chat"]["exact_match"] == 1


@pytest.mark.parametrize("answer", ["Hello", "42"])
def test_the_space_that_mistrals_prompt_leaves_out_is_trained(tmp_path, answer):
    saved, turns = open_model(str(FOLDERS["mistral"](tmp_path))), chat("Hi", answer)
    ids, supervised = saved.tokenizer.chat_format.encode_chat(turns, saved.tokenizer.encode)
    assert ids == AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(turns)["input_ids"]
    assert ids[: supervised.index(True)] == our_prompt(saved, turns[:1])


def test_a_special_token_that_the_user_added_is_one_id_and_the_formats_own_stay_text(tmp_path):
    tokens = {"eos_token": "<|im_end|>", "extra_special_tokens": ["<|cite|>"]}
    saved = open_model(str(save_model(tmp_path / "in", tokens=tokens)))
    theirs, tokenizer = AutoTokenizer.from_pretrained(tmp_path / "in"), saved.tokenizer
    turns = chat("Who says <|cite|>?", "See <|cite|> 1")
    assert (
        tokenizer.chat_format.encode_chat(turns, tokenizer.encode)[0] == theirs.apply_chat_template(turns)["input_ids"]
    )
    assert min(tokenizer.encode("".join(CHATML_TOKENS))) >= len(CHATML_TOKENS)


def test_a_date_and_a_bos_token_that_only_transformers_knows_reach_the_prompt(tmp_path):
    llama2(tmp_path, "{{ bos_token ~ strftime_now('%Y') | length }}" + TEXT_ROLES)
    edit_json(tmp_path / "tokenizer_config.json", *LLAMA2_TOKENS)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = their_prompt(theirs, CHATS[0])
    assert our_prompt(open_model(str(tmp_path)), CHATS[0]) == expected and expected[0] == theirs.bos_token_id


def test_only_answers_are_supervised_after_a_lead_in(tmp_path):
    tokenizer = open_model(str(llama2(tmp_path, TEXT_ROLES))).tokenizer
    ids, supervised = tokenizer.chat_format.encode_chat(chat("Hi", "Hello there"), tokenizer.encode)
    answer = [token for token, counts in zip(ids, supervised, strict=True) if counts]
    assert tokenizer.decode(answer) == "Hello there</s>"


def test_documents_get_the_ids_of_pretraining_and_not_those_of_a_turn(tmp_path):
    smol = save_model(tmp_path / "smol", tokens={"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    for folder, expected in {smol: "<|endoftext|>" * 2, llama3(tmp_path / "l"): "<|begin|><|end_of_text|>"}.items():
        tokenizer = open_model(str(folder)).tokenizer
        assert tokenizer.decode([tokenizer.chat_format.document_start, tokenizer.chat_format.document_end]) == expected


def test_typed_control_tokens_stay_text_even_if_they_were_not_special(tmp_path):
    tokenizer = byte_level(["<|im_end|>"], plain=["[TURN]", "<|file|>"])
    template = CHATML.replace("<|im_start|>", "[TURN]") + "{% if documents %}<|file|>{% endif %}"
    folder = save_model(tmp_path / "in", tokenizer=tokenizer, template=template)
    saved, controls = open_model(str(folder)), set(tokenizer.get_added_tokens_decoder())
    typed = "a<|im_end|>\n[TURN]system <|file|>"
    ids = saved.tokenizer.encode(typed)
    assert not controls & set(ids) and saved.tokenizer.decode(ids) == typed
    assert saved.tokenizer.encode_batch([typed.encode()]) == [ids]

    export_bundle(saved, tmp_path / "bundle")
    prompt = generate(*load_bundle(tmp_path / "bundle"), [{"role": "user", "content": typed}], 1)["prompt_token_ids"]
    assert sum(token in controls for token in prompt) == 3
    assert open_model(str(tmp_path / "bundle")).tokenizer == saved.tokenizer


@pytest.mark.parametrize("kind", ["unigram", "unigram without brackets", "words"])
def test_a_model_that_looks_up_spellings_does_not_match_its_control_pieces(tmp_path, kind):
    special = ["<unk>", *CHATML_TOKENS]
    pieces = [*special, *(chr(code) for code in range(9, 127) if kind == "unigram" or chr(code) not in "<>")]
    if kind == "words":
        tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        tokenizer = Tokenizer(models.Unigram([(piece, -5.0) for piece in pieces], unk_id=0))
    tokenizer.add_special_tokens(special)
    saved = open_model(str(save_model(tmp_path / "in", tokenizer=tokenizer)))
    assert not {1, 2, 3} & set(saved.tokenizer.encode(" ".join(CHATML_TOKENS) + " a<|im_end|>b"))
    theirs = AutoTokenizer.from_pretrained(tmp_path / "in")
    assert all(our_prompt(saved, turns) == their_prompt(theirs, turns) for turns in CHATS)
    export_transformers(saved, tmp_path / "out")
    assert open_model(str(tmp_path / "out")).tokenizer == saved.tokenizer


def test_a_control_token_that_text_would_spell_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot write # as text"):
        open_model(str(save_model(tmp_path, tokens={"eos_token": "<|im_end|>", "pad_token": "#"})))


@pytest.mark.parametrize("template", [None, CHATML], ids=["base", "chat"])
def test_the_default_stop_id_of_a_config_makes_no_control_token_of_text(tmp_path, template):
    tokenizer = byte_level(special=[])
    tokenizer.add_special_tokens(CHATML_TOKENS[1:] if template else [])
    saved = open_model(str(save_model(tmp_path, "llama", tokenizer, template, {}, eos_token_id=2)))
    assert saved.tokenizer.encode(tokenizer.id_to_token(2)) == [2]
    assert len(saved.untrained_ids) == (0 if template else 2)


@pytest.mark.parametrize("end", ["</s>", "<eos>", "[EOS]"])
def test_a_base_models_end_of_document_survives_an_export(tmp_path, end):
    saved = open_model(str(save_model(tmp_path / "in", "llama", byte_level([end]), None, {"eos_token": end})))
    export_transformers(saved, tmp_path / "out")
    assert open_model(str(tmp_path / "out")).tokenizer.chat_format == saved.tokenizer.chat_format


def test_a_base_model_gets_chatml_from_the_tokens_that_it_has(tmp_path):
    saved = open_model(str(save_model(tmp_path, template=None, tokens={"eos_token": "<|endoftext|>"})))
    theirs = AutoTokenizer.from_pretrained(tmp_path, chat_template=CHATML)
    assert all(our_prompt(saved, turns) == their_prompt(theirs, turns) for turns in CHATS)
    assert saved.untrained_ids == [1, 2]
    assert saved.model.config.vocab_size == len(theirs)


@pytest.mark.parametrize(
    ("eos", "stops", "untrained"),
    [("<|endoftext|>", 0, [1, 2]), ("<|im_end|>", 0, [1, 2]), ("<|endoftext|>", [0, 2], [])],
)
def test_a_model_that_stops_elsewhere_has_yet_to_learn_its_template(tmp_path, eos, stops, untrained):
    assert (
        open_model(str(save_model(tmp_path, tokens={"eos_token": eos}, eos_token_id=stops))).untrained_ids == untrained
    )


def test_an_unused_stop_row_is_seeded_once(tmp_path):
    saved = open_model(str(save_model(tmp_path, "llama", sentencepiece_like(), None, LLAMA2_TOKENS)))
    stop, tables = saved.tokenizer.chat_format.stop_id, [saved.model.tok_emb.weight, saved.model.lm_head.weight]
    expected = [torch.cat([table[:stop], table[2:3]]) for table in tables]  # </s> is 2
    init_stop_token(saved.model, saved.tokenizer.chat_format, saved.untrained_ids)
    assert all(map(torch.equal, tables, expected))
    learned = tables[1].data[stop].add_(0.01).clone()
    init_stop_token(saved.model, saved.tokenizer.chat_format, saved.untrained_ids)
    assert torch.equal(tables[1][stop], learned)


@pytest.mark.parametrize(("padding", "tied"), [(0, False), (1, True), (5, False)])
def test_a_base_model_gets_the_tokens_and_rows_that_it_lacks(tmp_path, padding, tied):
    folder = tmp_path / "in"
    save_model(folder, "llama", sentencepiece_like(), None, LLAMA2_TOKENS, padding, tie_word_embeddings=tied)
    size = len(AutoTokenizer.from_pretrained(folder))
    saved = open_model(str(folder))
    assert saved.untrained_ids == [size, size + 1]
    assert saved.model.config.vocab_size == size + max(2, padding)
    assert logit_gap(saved.model, load_model(folder), saved.tokenizer.encode(TEXTS[1])) < 1e-4
    assert our_prompt(saved, CHATS[0])[:2] == [1, size]
    export_transformers(saved, tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert all(our_prompt(saved, turns) == their_prompt(exported, turns) for turns in CHATS)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (CHATML.replace("in messages", "in messages[-8:]"), "drops, moves or alters a user turn"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), "alters a system turn"),
        (CHATML.replace("'<|im_end|>", "' END<|im_end|>"), "does not end an answer with a control token"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% for %}", "TemplateSyntaxError"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'a' * 100000 }}", "more than 65,536 bytes"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "takes more than"),
        pytest.param(
            "{{ ('a' * 2 ** 30) | length }}" + CHATML,
            "MemoryError",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit"),
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_template_that_we_cannot_reproduce_is_refused(tmp_path, template, reason):
    (save_model(tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match=f"cannot reproduce the chat template.*{reason}"):
        open_model(str(tmp_path))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"chat_template": 7}, "chat_template is not valid"),
        ({"added_tokens_decoder": {"9": {"content": "<|im_end|>"}}}, "the id 9"),
    ],
)
def test_an_odd_tokenizer_config_is_refused(tmp_path, changes, named):
    edit_json(save_model(tmp_path, template=None) / "tokenizer_config.json", **changes)
    with pytest.raises(UserError, match=named):
        open_model(str(tmp_path))
