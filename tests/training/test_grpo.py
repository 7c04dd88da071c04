"""Learning from a reward, against TRL's GRPOTrainer."""

import json
import runpy
import signal
import sys
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from helpers import (
    ROOT,
    WORDS,
    Block,
    Dropped,
    SourceSettings,
    after_forward,
    before_step,
    chat,
    command,
    read_json,
    read_lines,
    read_source,
    sets,
    weights,
    without_time_and_memory,
)
from lightning.pytorch.callbacks import LambdaCallback
from tiny_transformers import load_model, save_model, their_prompt
from transformers import AutoTokenizer

from niels_gpt import api
from niels_gpt.formats.weights import to_transformers

ROWS = [{"prompt": f"Say {word}", "Letter": "e"} for word in WORDS[:40]]
SMALL = {
    "device": "cpu",
    "precision": "fp32",
    "grpo.batch_size": 3,
    "grpo.num_generations": 4,
    "grpo.max_new_tokens": 6,
    "grpo.sample_tokens": 2,
    "grpo.lr": 0.01,
}
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
CHECKS = """
from pathlib import Path

Path(__file__).with_name("ran").touch()

def letters(completions, Letter, trainer_state, **others):
    if trainer_state.global_step == 3 and Path(__file__).with_name("broken").exists():
        return [1 / 0]
    return [text.count(letter) + sum(map(ord, text)) % 7 / 100 for text, letter in zip(completions, Letter)]
"""


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("grpo") / "base")


@pytest.fixture
def job(tmp_path, base):
    """The keywords of a small run, whose reward is in a file."""
    (tmp_path / "checks.py").write_text(CHECKS)
    files = {"prompts": write(tmp_path / "a.jsonl", ROWS), "reward": f"{tmp_path}/checks.py:letters", "init": base}
    return {"stage": "grpo", "run_dir": tmp_path / "run", "steps": 5, "overrides": SMALL} | files


def fit(job, changes=None, code=0, **flags):
    given = {key: value for key, value in (job | flags).items() if value is not None and key != "overrides"}
    arguments = [f"--{key.replace('_', '-')}={value}" for key, value in given.items()]
    return command("fit", *arguments, *sets(SMALL | (changes or {})), code=code)


def varied(prompts, completion_ids, **_):
    """One prompt gives no signal, and some answers get no reward at all."""
    return [
        1 if "Level" in str(prompt) else None if sum(ids) % 5 == 0 else sum(ids) % 7
        for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


def length(prompts, completion_ids, **_):
    return [
        None if sum(ids) % 5 == 0 or "Level" in str(prompt) else 0.3 * (len(ids) < 3)
        for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize(("padded", "beta", "temperature"), [(False, 0.0, 1.0), (True, 0.0, 0.7), (False, 0.4, 0.2)])
def test_the_loss_and_its_gradients_are_those_of_trl(tmp_path, job, base, padded, beta, temperature):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rows = [{"prompt": chat(text)} for text in ("Level", "Say something longer than the others", "Hi")]
    seen, tokenizer = SimpleNamespace(), AutoTokenizer.from_pretrained(base)

    def noted(prompts, completion_ids, **_):
        seen.prompts, seen.ids = prompts, completion_ids
        return varied(prompts, completion_ids)

    def before_the_update(trainer, module, optimizer):
        named = dict(module.model.named_parameters())
        seen.gradients = dict(to_transformers({name: x.grad.clone() for name, x in named.items()}, module.model.config))
        seen.weights = to_transformers({name: x.detach().clone() for name, x in named.items()}, module.model.config)

    changes = {"grpo.beta": beta, "grpo.temperature": temperature, "grpo.num_generations": 6}
    changes["grpo.seq_len"] = len(their_prompt(tokenizer, rows[1]["prompt"])) + 2  # which cuts those answers short
    files = {"prompts": write(tmp_path / "b.jsonl", rows), "val_prompts": job["prompts"]}
    settings = api.load_settings(**job | files | {"reward": [noted, length], "overrides": SMALL | changes})
    module, data = api.GRPOModule(settings), api.GRPODataModule(settings)
    hooks = LambdaCallback(
        on_fit_start=lambda *_: setattr(data, "pads", padded), on_before_optimizer_step=before_the_update
    )
    options = {"max_steps": 2, "accumulate_grad_batches": 2, "limit_val_batches": 0, "callbacks": [hooks]}
    L.Trainer(**QUIET, **options).fit(module, data)
    assert len(set(map(len, seen.ids))) > 1
    assert 0 < module.step_metrics["groups_without_signal"] < 1

    def rollout(prompts, trainer):
        asked = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        return {"prompt_ids": asked, "completion_ids": seen.ids, "logprobs": None}

    sizes = {"num_generations": 6, "per_device_train_batch_size": 18, "beta": beta, "temperature": temperature}
    config = GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, gradient_checkpointing=False, **sizes)
    policy = load_model(base)
    trainer = GRPOTrainer(policy, [varied, length], config, Dataset.from_list(rows), rollout_func=rollout)
    policy.load_state_dict(seen.weights)
    policy.train()
    trainer.current_gradient_accumulation_steps = 1
    theirs = trainer.compute_loss(
        policy, trainer._generate_and_score_completions([{"prompt": x} for x in seen.prompts])
    )
    theirs.backward()
    torch.testing.assert_close(module.step_metrics["train_loss"], theirs.detach(), rtol=1e-4, atol=1e-6)
    expected = {name: x.grad for name, x in policy.named_parameters()}
    assert all(x.abs().max() > 1e-4 for x in expected.values())
    torch.testing.assert_close(seen.gradients, expected, rtol=1e-3, atol=2e-5)


def test_a_prompt_is_computed_once_and_a_group_without_a_signal_not_at_all(tmp_path, job):
    rows = [{"prompt": f"{start} {'and so on ' * 10}"} for start in ("Level", "One", "Two")]
    positions = {True: 0, False: 0}  # in training and in sampling

    def count(block, inputs, output):
        positions[torch.is_grad_enabled()] += inputs[0].shape[:2].numel() * (block.attn.layer == 0) * counting

    files = {"prompts": write(tmp_path / "b.jsonl", rows), "val_prompts": job["prompts"], "reward": varied}
    settings, counting = api.load_settings(**job | files), False
    data = api.GRPODataModule(settings)

    def start(*_):
        nonlocal counting
        counting = True

    with after_forward(Block, count):
        trainer = L.Trainer(**QUIET, max_steps=1, limit_val_batches=0, callbacks=[LambdaCallback(on_train_start=start)])
        trainer.fit(api.GRPOModule(settings), data)
    prompt = max(len(each.question) for each in data.examples(0))
    assert prompt > 60
    assert 2 * prompt < positions[False] <= 3 * (prompt + 4 * 6)
    assert prompt < positions[True] <= 2 * (prompt + 4 * 6)


def test_it_learns_says_so_and_exports(tmp_path, job):
    job["reward"] = [job["reward"], lambda completions: [-0.01 * len(text) for text in completions]]
    summary = api.fit(**job | {"steps": 30})["grpo"]
    assert summary["completions"] == 30 * 3 * 4
    assert summary["val_reward"] > summary["initial_val_reward"] + 3
    assert summary["val_reward"] == pytest.approx(summary["val_rewards/letters"] + summary["val_rewards/lambda"])
    lines = read_lines(tmp_path / "run/grpo/metrics.jsonl")
    assert summary["best"]["val_reward"] == max(line["val_reward"] for line in lines if "val_reward" in line)
    page = (tmp_path / "run/report.html").read_text()
    for words in (
        "Reward against time",
        "Reward: letters",
        "Length of the answers",
        "Groups without a signal",
        "step 0",
    ):
        assert words in page
    assert page.count(" went from ") == 3  # each of the two rewards, and the loss on general text
    assert "of the answers are the same" in page and "It has forgotten much" in page

    (tmp_path / "ran").unlink()
    (tmp_path / "checks.py").write_text(CHECKS + "\n")  # the same text runs only once in a process
    again = "fit", "--stage", "grpo", "--run-dir", tmp_path / "run"
    assert f"A reward of {summary['best']['val_reward']:.3f}" in command(*again).out
    for format in ("bundle", "transformers", "gguf"):
        command("export", "--run-dir", tmp_path / "run", "--format", format, "--out", tmp_path / format)
    assert "FILE:letters" in command(*again, "--steps", 40, code=2).err
    assert not (tmp_path / "ran").exists()
    assert "checks.py" not in (tmp_path / "bundle/README.md").read_text() + page
    said = api.predict(model=tmp_path / "bundle", input=job["prompts"], out=tmp_path / "out.jsonl", max_new_tokens=6)
    assert all(row["prediction"].count("e") > 3 for row in read_lines(tmp_path / "out.jsonl")), said


@pytest.mark.parametrize("changes", [{}, {"grpo.lora_rank": 2, "grpo.beta": 0.1, "model.dropout": 0.1}])
def test_a_resume_after_a_signal_or_a_failed_reward_is_exact(tmp_path, job, monkeypatch, changes):
    fit(job, changes, run_dir=tmp_path / "whole")
    before_step(monkeypatch, lambda module: module.global_step == 1 and signal.raise_signal(signal.SIGINT))
    fit(job, changes, code=130)
    monkeypatch.undo()
    (tmp_path / "broken").touch()
    error = fit(job, changes, code=2).err
    assert "The reward letters raised ZeroDivisionError" in error and "line 8 of" in error and "prompt: 'Say " in error
    (tmp_path / "broken").unlink()
    assert "grpo.rewards: ['letters'] -> ['exact_match']" in fit(job, changes, code=2, reward="exact_match").err
    assert "resuming from step 3" in fit(job, changes).err
    ours, whole = tmp_path / "run/grpo", tmp_path / "whole/grpo"
    torch.testing.assert_close(weights(ours / "last.ckpt"), weights(whole / "last.ckpt"), rtol=0, atol=0)
    assert without_time_and_memory(ours / "metrics.jsonl") == without_time_and_memory(whole / "metrics.jsonl")
    if changes:
        command("export", "--model", ours / "last.ckpt", "--format", "peft", "--out", tmp_path / "peft")
        assert read_json(tmp_path / "peft/adapter_config.json")["r"] == 2


def test_scores_of_a_reward_that_was_edited_since_do_not_choose_the_best_checkpoint(tmp_path, job):
    fit(job, steps=2)
    (tmp_path / "checks.py").write_text(CHECKS.replace("return [text.count", "return [-100 + text.count"))
    assert "earlier scores no longer count" in fit(job, steps=3).err
    best = read_json(tmp_path / "run/grpo/summary.json")["best"]
    assert best["step"] == 3 and best["val_reward"] < -90
    command("export", "--run-dir", tmp_path / "run", "--out", tmp_path / "bundle")  # nor is the start called better


def test_a_long_answer_column_lengthens_the_answers_only_as_far_as_the_rewards_need(tmp_path, job):
    job |= {"prompts": [row | {"answer": "so " * 130} for row in ROWS], "overrides": {"device": "cpu"}}
    caps = [
        api.load_settings("finetune", **job | {"reward": reward, "run_dir": tmp_path / name}).grpo.max_new_tokens
        for name, reward in (("a", job["reward"]), ("b", "exact_match"))
    ]
    assert caps[0] == 256 < caps[1]


def test_a_stock_trainer_and_two_devices_reach_the_weights_of_fit(tmp_path, job):
    job |= {"steps": 3, "overrides": SMALL | {"grpo.lr": 0.001}}
    api.fit(**job)
    expected = weights(tmp_path / "run/grpo/last.ckpt")
    settings = api.load_settings(**job | {"run_dir": tmp_path / "stock"})
    trainer = L.Trainer(**QUIET, max_steps=3, accumulate_grad_batches=2)
    trainer.fit(module := api.GRPOModule(settings), api.GRPODataModule(settings))
    torch.testing.assert_close(dict(module.state_dict()), dict(expected), rtol=0, atol=1e-4)
    assert "train_reward" in trainer.callback_metrics
    module = api.GRPOModule.load_from_checkpoint(tmp_path / "run/grpo/last.ckpt")
    (scores,) = L.Trainer(**QUIET).validate(module, api.GRPODataModule(settings), verbose=False)
    assert scores["val_reward"] == pytest.approx(read_json(tmp_path / "run/grpo/summary.json")["val_reward"])

    (tmp_path / "broken").touch()  # so both ranks must stop, and save, in the validation after the last step
    fit(job, {"grpo.lr": 0.001, "devices": 2}, code=2, run_dir=tmp_path / "two")
    torch.testing.assert_close(weights(tmp_path / "two/grpo/last.ckpt"), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["changed", "foreign"])
def test_another_model_trains_within_a_time(tmp_path, job, kind):
    if kind == "changed":
        job["model_code"] = ROOT / "examples/moe.py"
    else:
        job["init"] = save_model(tmp_path / "other", "gpt_neox")
    shown = fit(job, {"grpo.beta": 0.1, "grpo.steps": 2}, steps=None, time="10m", config="finetune")
    assert "Each prompt gets 4 answers" in shown.err and f"--reward {job['reward']}" in shown.out + shown.err
    assert all(line["grad_norm"] > 0 for line in read_lines(tmp_path / "run/grpo/metrics.jsonl")[1:])


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        (None, "GRPO needs a reward"),
        ("checks.py", "is neither FILE:NAME"),
        ("checks.py:absent", "defines no function absent"),
        ("a.jsonl:f", "defines no function f"),
        ("exact_match", "Name their column with --answer-column"),
        (lambda completions: [float("nan")] * len(completions), "returned nan.\n  prompt: 'Say"),
        (lambda completions: completions, "returned .I do not know"),
        (lambda completions: sys.exit(0), "raised SystemExit"),
        (lambda completions: [1], "returned 1 values for 3 answers"),
        (lambda completions: 1, "returned 1 for 3 answers"),
        (lambda completions, letter: [], "missing .* 'letter'.* It can have Letter, completion_ids"),
    ],
)
def test_a_faulty_reward_is_refused_before_any_stage_trains(tmp_path, job, chat_file, monkeypatch, reward, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=words):
        api.fit(**job | {"reward": reward, "stage": "all", "chat": chat_file})
    assert not list(tmp_path.glob("run/*/metrics.jsonl"))


def test_after_sft_it_keeps_the_columns_and_says_if_nothing_is_rewarded(tmp_path, base):
    table = write(
        tmp_path / "a.jsonl", [{"Topic": word, "question": "Why?", "sql": f"SELECT {word}"} for word in WORDS[:20]]
    )
    columns = {"prompt_column": ["Topic", "question"], "answer_column": "sql"}
    run = tmp_path / "run"
    api.fit(stage="sft", run_dir=run, init=base, chat=table, steps=2, overrides=SMALL | {"sft.replay": 0}, **columns)
    shown = fit({"stage": "grpo", "run_dir": run, "prompts": table, "reward": "exact_match", "steps": 10})
    assert "for 10 steps, all answers to a prompt have got the same reward" in shown.err
    assert "Nothing was ever rewarded" in shown.out and "with SFT first" in " ".join(shown.out.split())
    assert read_lines(run / "grpo/samples.jsonl")[0]["prompt"].startswith("Topic: ")
    assert "validation reward of" in command("export", "--run-dir", run, code=2).err
    assert read_json(run / "grpo/resolved_settings.json")["record"]["pretraining"]
    unanswered = [{"Topic": word, "question": "Why?"} for word in WORDS[:9]]
    again = api.load_settings(stage="grpo", run_dir=run, prompts=unanswered, restart=True)
    assert [source.prompt_columns for source in again.grpo.sources.values()] == [["Topic", "question"]]
    assert set(api.evaluate(model=run / "grpo/last.ckpt")) >= {"chat"}


def test_every_form_of_a_row_gives_its_prompt_and_right_answer(tmp_path):
    def read(row, **options):
        source = SourceSettings(path=[str(write(tmp_path / "a.jsonl", [row]))], **options)
        ((*asked, last),) = (record.content for record in read_source("a", source, "prompts", tmp_path, Dropped()))
        stored = json.loads(last["row"])
        return asked, stored["prompt"], stored["right_answer"]

    hi, call = chat("Hi"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
    assert read("Hi") == read({"question": "Hi", "id": 3}) == (hi, "Hi", None)
    assert read({"prompt": "Hi", "question": "Unused", "answer": 4}) == (hi, "Hi", "4")
    assert read({"prompt": "Hi", "right_answer": "Yes"}) == (hi, "Hi", "Yes")
    assert read({"prompt": hi, "context": "Unused", "completion": chat("", "Yes")[1:]}) == (hi, hi, "Yes")
    assert read({"messages": chat("Hi", "Yes")}) == read({"messages": hi, "answer": "Yes"}) == (hi, hi, "Yes")
    assert read({"messages": chat("Hi", "Yes", "Why?")})[1:] == (chat("Hi", "Yes", "Why?"), None)
    assert read({"messages": [*hi, call]})[2] == '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert (
        read({"x": "Hi", "a": 1, "b": "c"}, prompt_columns=["x"], answer_column=["a", "b"])[2] == '{"a": 1, "b": "c"}'
    )
    with pytest.raises(ValueError, match="Name the user's turn with --prompt-column"):
        read({"problem": "Hi", "solution": "Yes"})


def test_a_function_gets_what_trl_gives_it(tmp_path, job):
    calls = []

    async def noted(**arguments):
        calls.append(arguments)
        return torch.zeros(len(arguments["prompts"]))

    rows = [{"prompt": chat(f"Say {word}"), "Tags": [word], "call": {"b": 1, "a": 2}} for word in WORDS[:30]]
    rows[-1]["rare"] = 1
    api.fit(**job | {"prompts": write(tmp_path / "b.jsonl", rows), "reward": noted, "steps": 1})
    for call in calls:
        assert call["prompts"] == [chat(f"Say {word}") for (word,) in call["Tags"]]
        assert {message["role"] for (message,) in call["completions"]} == {"assistant"}
        assert set(map(json.dumps, call["call"])) == {'{"b": 1, "a": 2}'}
        assert call["rare"] == [1 if tags == [WORDS[29]] else None for tags in call["Tags"]]


def test_the_example_runs(tmp_path, base, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["reward.py", "1", str(base)])
    example = runpy.run_path(str(ROOT / "examples/reward.py"), run_name="__main__")
    assert "The held-out reward went from" in capsys.readouterr().out
    order = json.dumps({"name": "Elif", "item": "lamps"})
    assert example["names_the_order"](["Lamps for Elif.", "For Elif.", "No."], [order] * 3) == [1, 0.5, 0]
