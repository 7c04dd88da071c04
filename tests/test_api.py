"""`niels_gpt.api`, and the examples that use it."""

import argparse
import inspect
import logging
import pydoc_data.topics
import re
import runpy
import signal
import threading

import jedi
import numpy as np
import pytest
import torch
from forking import forks, run_as_script
from helpers import ROOT, TINY, chat, chats, read_json, read_lines, weights, write_chats, write_documents
from lightning.pytorch.callbacks import (
    Callback,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    Timer,
    TQDMProgressBar,
    WeightAveraging,
)
from tiny_transformers import save_model

from niels_gpt import api

EACH_STAGE = {"batch_size": 3, "micro_batch_size": 1, "eval_every": 2}


@pytest.fixture
def flags(tmp_path, text_folder, chat_file):
    return {"run_dir": tmp_path / "run", "text": text_folder, "chat": [str(chat_file)], "overrides": TINY, "steps": 6}


def process_state():
    loggers = [logging.getLogger(name) for name in ("", "lightning.pytorch", "lightning.fabric")]
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        [(logger.level, list(logger.handlers)) for logger in loggers],
        (torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.is_grad_enabled()),
        (torch.backends.cudnn.allow_tf32, torch.are_deterministic_algorithms_enabled(), torch.get_rng_state().tolist()),
    )


def test_the_functions_return_what_the_commands_report_and_leave_the_process_as_it_was(flags, tmp_path, capsys):
    before = process_state()
    assert api.fit(**flags, dry_run=True)["settings"]["pretrain"]["steps"] == 6
    assert api.prepare(**flags)["sft"]["chats"]["documents"] > 0
    summaries = api.fit(**flags)
    assert summaries == {stage: read_json(tmp_path / "run" / stage / "summary.json") for stage in ("pretrain", "sft")}
    scores = api.evaluate(model=tmp_path / "run", limit=1)
    assert scores["chat"]["loss"] == pytest.approx(summaries["sft"]["best"]["val_loss"], rel=1e-5)
    assert (api.export(run_dir=tmp_path / "run", out=tmp_path / "out", format="transformers") / "config.json").exists()
    assert process_state() == before
    assert not capsys.readouterr().out


def test_dir_help_and_an_editor_show_the_public_names_and_no_others():
    functions = {"evaluate", "export", "fit", "load", "load_settings", "predict", "prepare", "report"}
    assert {name for name in dir(api) if name.islower()} == functions
    classes = [getattr(api, name) for name in set(dir(api)) - functions]
    assert {api.SFTModule, api.RunRecorder} < {*classes}
    assert all(each.__module__.startswith("niels_gpt.training.") for each in classes)
    assert sorted(api.__all__) == dir(api)
    script = jedi.Script("from niels_gpt import api\napi.", project=jedi.Project(ROOT))  # it only reads the source
    assert {each.name for each in script.complete() if not each.name.startswith("_")} == set(dir(api))


def test_fit_works_in_a_thread(flags):
    results = []
    thread = threading.Thread(target=lambda: results.append(api.fit(**flags)))
    thread.start()
    thread.join()
    assert results[0]["sft"]["steps"] == 6


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_is_a_keyboard_interrupt_and_ends_no_process(flags, presses):
    def press(*_):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        api.fit(**flags, callbacks=[LambdaCallback(on_train_batch_start=press)])
    assert process_state() == before


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"stage": "dpoo"}, "stage must be"),
        ({"txt": "a"}, "Unknown keyword txt"),
        ({"steps": 0}, "steps"),
        ({"time": "soon"}, "with its unit"),
        ({"text": "absent"}, "does not exist"),
        ({"overrides": {"model.n_layer": 1}}, "model.n_layers"),
        ({"config": "labtop"}, "laptop"),
    ],
)
def test_a_mistake_is_a_value_error(flags, mistake, words):
    with pytest.raises(ValueError, match=words):
        api.fit(**flags | mistake)


def test_a_callback_that_stops_a_stage_finishes_it_between_steps_and_the_next_begins_afresh(flags, tmp_path):
    sizes = {f"{stage}.{key}": value for stage in ("pretrain", "sft") for key, value in EACH_STAGE.items()}
    flags |= {"overrides": TINY | sizes, "steps": 50}
    summaries = api.fit(**flags, callbacks=[EarlyStopping("val_loss", min_delta=100, patience=2)])
    assert [summary["steps"] for summary in summaries.values()] == [6, 6]
    assert api.fit(**flags) == summaries

    def stop_in_mid_step(trainer, module, outputs, batch, batch_idx):
        trainer.should_stop |= batch_idx == 6

    api.fit(**flags, stage="pretrain", restart=True, callbacks=[LambdaCallback(on_train_batch_end=stop_in_mid_step)])
    assert [line["step"] for line in read_lines(tmp_path / "run/pretrain/metrics.jsonl") if "val_loss" in line] == [
        2,
        3,
    ]


def test_a_plan_of_auto_is_resolved_and_kept(tmp_path, text_folder):
    first, second = (api.load_settings("auto", text=text_folder, run_dir=tmp_path, time="20s") for _ in range(2))
    assert first == second
    assert first.pretrain.lr
    assert api.PretrainModule(first).model.config.d_model == first.model.d_model


@pytest.mark.guides
def test_the_example_of_the_manual_runs_as_printed(tmp_path):
    (code,) = re.findall(r"```python\n(import lightning.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    write_documents(
        tmp_path / "books",
        [*pydoc_data.topics.topics.values(), inspect.getsource(argparse), inspect.getsource(inspect)],
    )
    write_chats(tmp_path / "chats.jsonl", chats(40))
    (tmp_path / "script.py").write_text(re.sub(r"steps=\d+", "steps=3", code))
    process = forks.Process(target=run_as_script, args=(tmp_path / "script.py", tmp_path))
    process.start()
    process.join()
    assert (tmp_path / "bundle/inference.py").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [("stock_trainer", "metrics.csv"), ("custom_loss", "val_loss"), ("train_export_ask", "Who are you?")],
)
@pytest.mark.guides
def test_an_example_runs(tmp_path, name, words):
    process = forks.Process(target=run_as_script, args=(ROOT / f"examples/{name}.py", tmp_path, "3"))
    process.start()
    process.join()
    assert process.exitcode == 0
    assert words in (tmp_path / "printed").read_text()


@pytest.mark.parametrize("same_tokenizer", [True, False])
def test_a_student_learns_from_a_teacher(tmp_path, chat_run, bundle, monkeypatch, capsys, same_tokenizer):
    monkeypatch.chdir(tmp_path)
    student = chat_run / "pretrain" if same_tokenizer else save_model(tmp_path / "other")
    taught = write_chats(tmp_path / "chats.jsonl", [chat(text, "No.") for text in ("Hello", "Who are you?")])
    monkeypatch.setattr("sys.argv", ["distill.py", str(bundle), str(student), str(taught), "3"])
    runpy.run_path(str(ROOT / "examples/distill.py"))
    assert "val_loss" in capsys.readouterr().out
    if same_tokenizer:
        assert weights("distilled.ckpt").keys() == weights(student / "best.ckpt").keys()
    else:
        assert read_lines("distilled.jsonl")[0]["messages"] == chat("Hello", "Hello there!")


def test_lightnings_own_callbacks_serve_each_stage(flags, tmp_path):
    saver = ModelCheckpoint(monitor="val_loss")
    summaries = api.fit(**flags, callbacks=[saver, Timer({"hours": 1}), WeightAveraging(), TQDMProgressBar()])
    assert [summary["steps"] for summary in summaries.values()] == [6, 6]
    assert str(tmp_path / "run/sft") in saver.best_model_path
    averaged = api.evaluate(model=tmp_path / "run", limit=1)["chat"]["loss"]
    assert averaged == pytest.approx(summaries["sft"]["best"]["val_loss"], rel=1e-5)


def test_a_callbacks_state_that_could_not_be_read_again_is_refused_at_once(flags, tmp_path):
    class Careless(Callback):
        def state_dict(self):
            return {"mean": np.float64(1)}

    with pytest.raises(ValueError, match="cannot hold a numpy"):
        api.fit(**flags, callbacks=[Careless()])
    assert not (tmp_path / "run/pretrain/last.ckpt").exists()
