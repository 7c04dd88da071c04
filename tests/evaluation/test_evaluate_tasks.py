"""Tasks: how they are read and worded, and their scores against a plain computation in Transformers."""

import json
import math
import random
import subprocess

import pytest
import torch
from helpers import BOS, NATIVE_FORMAT, WORDS, TextTokenizer, command, open_model
from stand_in_hub import StandInHub, card, json_lines, parquet
from test_evaluate import evaluate, filled
from tiny_transformers import byte_level, load_model, save_model
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

from niels_gpt.evaluation.log_probs import Continuation, likelihoods
from niels_gpt.evaluation.tasks import Item, encode_item, read_task, score_choices, task_metrics

ROWS = {
    "blimp": (
        {"sentence_good": "Cats purr.", "sentence_bad": "Cats purrs.", "UID": "x"},
        Item("", ["Cats purr.", "Cats purrs."], 0),
    ),
    "lambada": ({"text": "One two\n\nthree four"}, Item("One two\n\nthree", ["four"], 0)),
    "hellaswag": (
        {
            "activity_label": "Tea",
            "ctx_a": "[header] How to brew [title] Boil it.",
            "ctx_b": "the POT",
            "endings": [" hums. [step] Wait.", "flies."],
            "label": "1",
        },
        Item("Tea: How to brew. Boil it. The pot", ["hums. Wait.", "flies."], 1),
    ),
    "piqa": (
        {"goal": "Dry a cup", "sol1": "Soak it ", "sol2": "Wipe it", "label": 1},
        Item("Question: Dry a cup\nAnswer:", ["Soak it ", "Wipe it"], 1),
    ),
    "arc_easy": (
        {
            "question": "Ice is?",
            "choices": {"text": ["hot", "cold", "gas"], "label": ["1", "2", "3"]},
            "answerKey": "2",
        },
        Item("Question: Ice is?\nAnswer:", ["hot", "cold", "gas"], 1),
    ),
}


def write_rows(path, rows):
    path.write_bytes(json_lines(rows))
    return str(path)


def random_items(count, longest=6):
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(WORDS[:40], k=rng.randint(1, most)))

    sizes = [rng.randint(2, 5) for _ in range(count)]
    return [Item(words(longest), [words(3) for _ in range(size)], rng.randrange(size)) for size in sizes]


@torch.no_grad()
def their_scores(folder, items, window=512):
    """Each choice alone, in a forward pass of its own."""
    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)

    def score(context, choice):
        start = "" if context or tokenizer.bos_token else "<|endoftext|>"
        ids = tokenizer.encode(f"{start}{context} {choice}")
        length = len(ids) - len(tokenizer.encode(start + context.rstrip()))
        ids = torch.tensor(ids[-window - 1 :])
        return model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[-length:].sum().item()

    return [[score(item.context, choice) for choice in item.choices] for item in items]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("bos", [None, "<s>"])
@torch.no_grad()
def test_shared_contexts_give_the_likelihoods_of_separate_passes(tmp_path, device, bos):
    tokenizer = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"], bos=bos)
    save_model(tmp_path, tokenizer=tokenizer, tokens={"eos_token": "<|im_end|>", "bos_token": bos})
    many = Item("Hello", [f"{number} " + "z" * 200 for number in range(12)], 0)  # more than fills a tree
    items = [*random_items(30), Item("", ["a b", "a b c", "a"], 0), Item("Hello, \n", ["what", "what"], 0), many]
    saved = open_model(str(tmp_path))
    saved.model.to(device)
    for (_, choices), expected in zip(score_choices(saved, "task", items), their_scores(tmp_path, items), strict=True):
        assert [choice.log_probability for choice in choices] == pytest.approx(expected, abs=1e-3)


@torch.no_grad()
def test_a_context_is_computed_once_for_all_its_choices(llama):
    saved, widths = open_model(str(llama)), []
    saved.model.blocks[0].register_forward_hook(lambda block, args, x: widths.append(x.size(0) * x.size(1)))
    score_choices(saved, "task", [Item("z" * 100, ["1", "2", "3", "4"], 0)])
    assert widths == [101]


def test_scores_follow_from_the_likelihoods_and_a_long_context_loses_its_start(tmp_path):
    model, items = save_model(tmp_path / "model", max_position_embeddings=48), random_items(40, longest=9)
    rows = [{"context": context, "choices": choices, "answer": answer} for context, choices, answer in items]
    too_long = {"context": "a", "choices": ["b", "z" * 48], "answer": 0}
    task = "--task", "mine=" + write_rows(tmp_path / "mine.jsonl", [*rows, too_long])
    done = command("evaluate", "--model", model, *task, "--json")
    assert "left out 1 of 41 items" in done.err
    assert "cut the start off" in done.err

    expected = {"source": "local files", "items": 40, "chance": sum(1 / len(item.choices) for item in items) / 40}
    scored = list(zip(items, their_scores(model, items, window=48), strict=True))
    for key, size in (("accuracy", lambda choice: 1), ("accuracy_norm", len)):
        picks = [torch.tensor(scores) / torch.tensor([*map(size, item.choices)]) for item, scores in scored]
        share = sum(int(pick.argmax()) == item.answer for pick, item in zip(picks, items, strict=True)) / 40
        expected |= {key: share, f"{key}_stderr": math.sqrt(share * (1 - share) / 39)}
    found = json.loads(done.out)["tasks"]["mine"]
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert (
        f"{expected['accuracy']:.1%} ± {expected['accuracy_stderr']:.1%}"
        in command("evaluate", "--model", model, *task).out
    )


@torch.no_grad()
def test_a_continuation_is_greedy_only_if_all_its_tokens_are(chat_run):
    saved = open_model(str(chat_run))
    ids = [BOS, *saved.tokenizer.encode("I am a")]
    for _ in range(2):
        ids.append(int(saved.model(torch.tensor([ids]))[0, -1].argmax()))
    right, wrong = Continuation(tuple(ids), 2), Continuation((*ids[:-1], ids[-1] + 1), 2)
    found = likelihoods(saved.model, [[right, wrong]], "scoring")
    assert (found[right].greedy, found[wrong].greedy) == (True, False)


def test_a_tie_is_never_right(llama, tmp_path):
    same = write_rows(tmp_path / "same.jsonl", [{"question": "Which?", "choices": ["this", "this"], "answer": 0}])
    assert evaluate(llama, "--task", f"same={same}")["tasks"]["same"] == {
        **{"source": "local files", "items": 1, "chance": 0.5},
        **{"accuracy": 0, "accuracy_stderr": None, "accuracy_by_length": 0.5},
        **{"accuracy_norm": 0, "accuracy_norm_stderr": None, "accuracy_norm_by_length": 0.5},
    }
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"sentence_good": "1", "sentence_bad": "3 4"}])
    words = write_rows(tmp_path / "words.jsonl", [{"text": "1 2"}])
    found = evaluate(filled(tmp_path / "zero", 0.0), "--task", f"blimp={pairs}", f"lambada={words}")["tasks"]
    assert (found["blimp"]["accuracy"], found["blimp"]["accuracy_by_length"], found["lambada"]["accuracy"]) == (0, 1, 0)


@pytest.mark.parametrize(("choices", "key"), [(["1", "2 3"], "accuracy"), (["1 2", "Ж Щ"], "accuracy_norm")])
def test_length_alone_is_not_taken_for_skill(tmp_path, choices, key):
    """The right choice has the fewest tokens, or the fewest to a character, and the model is only noise."""
    model, rows = (
        filled(tmp_path / "model", 1e-3),
        [{"question": word, "choices": choices, "answer": 0} for word in WORDS],
    )
    task = "--task", "mine=" + write_rows(tmp_path / "mine.jsonl", rows[:30])
    found = evaluate(model, *task)["tasks"]["mine"]
    assert (found[key], found[f"{key}_by_length"], found["chance"]) == (1, 1, 0.5)
    assert command("evaluate", "--model", model, *task).out.splitlines()[2].split()[-1] == "no"


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "count"), [("blimp", 13_400), ("lambada", 5153), ("hellaswag", 1000), ("piqa", 1838), ("arc_easy", 2376)]
)
@torch.no_grad()
def test_zero_logits_are_no_better_than_chance_on_the_real_tasks(shared_data, chat_run, name, count):
    items = read_task(name, str(shared_data / "evals" / name), None)
    assert len(items) == count
    saved = open_model(str(chat_run))
    saved.model.lm_head.weight.zero_()
    found = task_metrics(score_choices(saved, name, items[:: count // 150]), saved.model.config.vocab_size)
    assert found["accuracy"] == found.get("accuracy_norm", 0) == 0


def test_a_token_that_spans_the_boundary_does_not_swallow_the_choice():
    pieces = [(piece, -1.0) for piece in ("0", "1", "2", "a", " ", "b", "a b")]
    tokenizer = TextTokenizer(Tokenizer(models.Unigram(pieces)).to_str(), NATIVE_FORMAT)
    assert encode_item(tokenizer, Item("a", ["b"], 0)) == [((BOS, 3, 4, 5), 2)]


@pytest.mark.parametrize("name", ROWS)
def test_each_task_is_worded_as_in_the_harness(tmp_path, name):
    row, item = ROWS[name]
    assert read_task(name, write_rows(tmp_path / "rows.jsonl", [row]), None) == [item]


def test_piqa_finds_its_labels_beside_it(tmp_path):
    path = write_rows(tmp_path / "valid.jsonl", [{"goal": "g", "sol1": "a", "sol2": "b"}] * 3)
    (tmp_path / "valid-labels.lst").write_text("1\r\n0\r\n1\r\n", "utf-16")
    for given in (path, str(tmp_path)):
        assert [item.answer for item in read_task("piqa", given, None)] == [1, 0, 1]
    (tmp_path / "valid-labels.lst").write_text("1\n0\n")
    with pytest.raises(ValueError, match="2 labels for the 3 rows"):
        read_task("piqa", path, None)


def test_own_questions_come_in_several_forms(tmp_path):
    answers = [{"answer": "b"}, {"answer": "B"}, {"correct": "(B)"}, {"label": "B."}]
    write_rows(tmp_path / "a.jsonl", [{"question": "Q?", "choices": ["x", "0"]} | answer for answer in answers])
    (tmp_path / "b.csv").write_text("Question,A,B,C,Answer\nQ?,x,0,,b\n")
    assert read_task("mine", str(tmp_path), None) == [Item("Question: Q?\nAnswer:", ["x", "0"], 1)] * 5

    rows = [
        {"context": f"Text {number}.", "question": "Q?", "choices": ["a", "b"], "answer": 0} for number in range(10)
    ]
    found = read_task("mine", write_rows(tmp_path / "c.jsonl", rows), 2)
    assert [item.context for item in found] == [f"Text {number}.\nQuestion: Q?\nAnswer:" for number in (2, 7)]


def write_quiz(folder, content):
    (path := folder / ("quiz.json" if content.startswith("{") else "quiz.csv")).write_text(content)
    return str(path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("question,A,B,C,answer\nQ?,x,y,z,0\nQ?,1,2,3,2\n", ["x", "3"]),
        ("question,A,B,C,answer\nQ?,x,y,z,B\nQ?,the,an,a,a\n", ["y", "the"]),
        ("question,A,B,C,answer\nQ?,the,an,a,(A)\n", ["the"]),
        ("question,A,B,answer\nQ?,x,y,1\nQ?,x,y,2.0\n", ["x", "y"]),
        ("Question;Option 1;Option 2;Correct answer\nQ? ;x ; y;2\nQ?;x;y;1\n", ["y", "x"]),
        ("question,Option 1,Option 2,answer\nQ?,x,y,1\n", ["x"]),
        ("question,Option 1,Option 2,answer\nQ?,x,y,1\nQ?,x,y,0\n", ["y", "x"]),
        ("question,choice_a,choice_b,correct\nQ?,x,y,(B)\nQ?,x,y, a.\n", ["y", "x"]),
        ("question,choices,answer\nQ?,\"['Lyon', 'Paris']\",paris\n", ["Paris"]),
        ('{"question": "Q?", "options": [12, 0, 7], "answer": 7}', ["7"]),
        ('{"question": "Q?", "a": 5, "b": 0, "answer": "b"}', ["0"]),
        ('{"question": "Q?", "choices": ["True", "False"], "answer": true}', ["True"]),
        ('{"question": "Q?", "options": {"B": "x", "A": "y"}, "answer": "A"}', ["y"]),
        ('{"question": "Q?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}', ["y"]),
    ],
)
def test_the_answers_of_a_quiz_are_all_read_in_one_way(tmp_path, content, expected):
    found = read_task("mine", write_quiz(tmp_path, content), None)
    assert [item.choices[item.answer] for item in found] == expected
    assert {item.context for item in found} == {"Question: Q?\nAnswer:"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,A,B,C,answer\nQ?,x,y,z,1\nQ?,x,y,z,2\n", "could be a number from 0 or a number from 1"),
        ("question,A,B,C,answer\nQ?,the,an,a,a\n", "could be a choice's text or a choice's label"),
        ('{"question": "Q?", "choices": [1, 0], "answer": 0}', "could be a choice's text or a number from 0"),
        ("question,A,B,answer\nQ?,x,y,0\nQ?,x,y,2\n", "Question 2 of mine writes its answer in another way"),
        ("question,A,B,answer\nQ?,x,y,B\nQ?,x,y,1\n", "Question 2 of mine writes its answer in another way"),
    ],
)
def test_a_quiz_whose_answers_are_in_doubt_is_refused(llama, tmp_path, content, message):
    error = command("evaluate", "--model", llama, "--task", f"mine={write_quiz(tmp_path, content)}", code=2).err
    assert message in error and "such as (B)" in error


@pytest.mark.parametrize(
    ("flags", "row", "message"),
    [
        (["mmlu"], {}, "is not one of blimp, lambada"),
        (["piqa="], {}, "nor of the form NAME=PATH"),
        (["ARC-Easy=a", "arc_easy=b"], {}, "arc_easy is given twice"),
        (["mine=absent"], {}, "There is no file or folder"),
        (["mine=prose.txt"], {}, "has no items (files that are not tables: 1)"),
        (["mine=rows.jsonl"], ["a", "b"], "is not an object"),
        (["mine=rows.jsonl"], {"text": "a"}, "line 1 has no text in `question`"),
        (["mine=rows.jsonl"], {"question": "q", "choices": ["a"], "answer": 0}, "two or more texts"),
        (["mine=rows.jsonl"], {"question": "q", "choices": ["a", " "], "answer": 0}, "blank choice"),
        (["mine=rows.jsonl"], {"question": "q", "choices": ["a", "b"], "answer": 3}, "none of its choices"),
        (["mine=rows.jsonl"], {"question": "q", "choices": ["a", "b"], "answer": True}, "none of its choices"),
        (["mine=rows.jsonl"], {"question": "\ud800", "choices": ["a", "b"], "answer": 0}, "lone surrogate"),
        (["mine=rows.jsonl"], {"question": "q", "choices": ["a", "z" * 600], "answer": 0}, "does not fit 512"),
        (["hellaswag=rows.jsonl"], ROWS["hellaswag"][0] | {"label": ""}, "Give hellaswag with its answers"),
        (["arc_easy=rows.jsonl"], ROWS["arc_easy"][0] | {"answerKey": "A"}, "`answerKey`"),
    ],
)
def test_mistakes_are_explained(llama, tmp_path, monkeypatch, flags, row, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [row, row])
    (tmp_path / "prose.txt").write_text("Just words.\n")
    assert message in command("evaluate", "--model", llama, "--task", *flags, code=2).err


def test_a_task_is_fetched_from_the_hub_once_and_in_few_requests(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    (row, item), paradigms = ROWS["blimp"], [f"paradigm_{number:02}" for number in range(67)]
    files = {"README.md": card(**{name: {"train": f"{name}/train-*"} for name in paradigms})}
    files |= {f"{name}/train-00000-of-00001.parquet": parquet([row | {"sentence_bad": name}]) for name in paradigms}
    expected = [item._replace(choices=["Cats purr.", name]) for name in paradigms]
    with StandInHub() as hub:
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        hub.publish("nyu-mll/blimp", files)
        assert read_task("blimp", None, None) == expected
        assert len(calls := [path for _, path in hub.requests if path.startswith("/api/")]) == 1, calls
        with pytest.raises(ValueError, match="To read a local copy instead: --task piqa=PATH"):
            read_task("piqa", None, None)
    monkeypatch.delattr(subprocess, "Popen")
    assert read_task("blimp", None, None) == expected
