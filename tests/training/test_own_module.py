"""A user's subclass under `fit`, and a user's Trainer with `RunRecorder`."""

import signal

import pytest
import torch
import torch.nn.functional as F
from helpers import command, read_json, read_lines, weights
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from stock_trainer import assert_same_weights

from niels_gpt import api


def smoothed(base=api.PretrainModule, smoothing=0.3):
    """A class as a notebook's cell would define it. Its constructor takes nothing but the settings."""

    class Smoothed(base):
        SMOOTHING = smoothing

        def __init__(self, settings):
            super().__init__(settings)
            self.bias = torch.nn.Parameter(torch.randn(self.model.config.vocab_size))

        def compute_loss(self, batch):
            logits = self.logits(batch) + self.bias
            return F.cross_entropy(logits, self.targets(batch), label_smoothing=self.SMOOTHING, reduction="sum")

    return Smoothed


def at_step(step, action):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == step and action(trainer))


def interrupted(**flags):
    with pytest.raises(KeyboardInterrupt):
        api.fit(**flags, callbacks=[at_step(3, lambda _: signal.raise_signal(signal.SIGINT))])


@pytest.mark.parametrize(("stage", "base"), [("pretrain", "PretrainModule"), ("sft", "SFTModule")])
def test_a_subclass_trains_as_under_a_stock_trainer_through_an_interruption_and_a_fault(
    flags, train, tmp_path, capsys, stage, base
):
    def run_out_of_memory(trainer):
        if trainer.accumulate_grad_batches == 1:
            raise torch.OutOfMemoryError

    base, given = getattr(api, base), flags(stage, {f"{stage}.micro_batch_size": 5}, run="fit")
    interrupted(**given, module=smoothed(base))
    api.fit(**given, module=smoothed(base), callbacks=[at_step(5, run_out_of_memory)])
    said = capsys.readouterr().err
    assert all(words in said for words in ("your Smoothed", "resuming from step 4", "Out of memory"))
    assert "has changed" not in said

    last = tmp_path / "fit" / stage / "last.ckpt"
    torch.manual_seed(api.load_settings(**given).seed)
    assert_same_weights(last, train(stage, module=smoothed(base)), atol=2e-3)
    with pytest.raises(AssertionError):
        assert_same_weights(last, train(stage), atol=2e-3)
    assert "Smoothed" in (tmp_path / "fit/report.html").read_text("utf-8")


def test_a_stage_keeps_its_module(flags, tmp_path, capsys):
    class Another(api.PretrainModule):
        pass

    interrupted(**flags(), module=smoothed())
    before = (tmp_path / "run/pretrain/last.ckpt").read_bytes()
    with pytest.raises(ValueError, match="began with Smoothed, not with Another"):
        api.fit(**flags(), module=Another)
    assert "module=Smoothed" in command("fit", "--run-dir", tmp_path / "run", "--stage", "pretrain", code=2).err
    assert (tmp_path / "run/pretrain/last.ckpt").read_bytes() == before

    summaries = api.fit(**flags(), module=smoothed(smoothing=0.2))
    assert "Smoothed has changed" in capsys.readouterr().err
    assert api.fit(**flags()) == summaries  # nothing is left to train, so no module is needed
    with pytest.raises(ValueError, match="not with Another"):
        api.fit(**flags(), module=Another)

    api.fit(**flags(steps=1), restart=True)
    with pytest.raises(ValueError, match="leave out module="):
        api.fit(**flags(steps=2), module=Another)


def test_each_subclass_trains_its_own_stage(flags, chat_file, tmp_path):
    class Mine(api.SFTModule):
        pass

    for module, words in ((Mine, "trains the stage sft"), ([smoothed()] * 2, "both train"), (object(), "subclass")):
        with pytest.raises(ValueError, match=words):
            api.fit(**flags(), module=module)
    both = flags(steps=2) | {"stage": "all", "chat": chat_file}
    api.fit(**both, module=Mine)
    records = [
        read_json(tmp_path / "run" / stage / "resolved_settings.json")["record"] for stage in ("pretrain", "sft")
    ]
    assert [record.get("module") for record in records] == [None, "Mine"]
    with pytest.raises(ValueError, match="began with Mine"):  # more pretraining makes SFT begin anew
        api.fit(**both | {"steps": 20})


def test_a_subclass_of_the_classifier_resumes(flags, tmp_path):
    class Mine(api.ClassifierModule):
        pass

    table = tmp_path / "labels.csv"
    table.write_text("text,label\n" + "".join(f"row {n} is {n % 3},kind {n % 3}\n" for n in range(60)))
    given = {run: flags("sft", {"sft.label_layers": 1}, run=run) | {"chat": table} for run in ("stock", "mine")}
    api.fit(**given["stock"])
    interrupted(**given["mine"], module=Mine)
    api.fit(**given["mine"], module=Mine)
    torch.testing.assert_close(*(weights(tmp_path / run / "sft/last.ckpt") for run in given))


def test_one_callback_makes_a_stock_trainer_leave_a_run(train, tmp_path):
    options = {"max_steps": 7, "val_check_interval": 3, "check_val_every_n_epoch": None}
    trainer = train(**options, callbacks=[api.RunRecorder()])
    assert_same_weights(trainer, train(**options))
    run = tmp_path / "run"
    assert [line["step"] for line in read_lines(run / "pretrain/metrics.jsonl") if "val_loss" in line] == [3, 6, 7]
    assert api.report(run) == run / "report.html"
    page = (run / "report.html").read_text("utf-8")
    assert f"{trainer.callback_metrics['val_loss']:.3f}" in page
    assert all(words in page for words in ("Loss against tokens", "Samples"))
    assert "Unfinished" not in page
    assert_same_weights(run / "pretrain/last.ckpt", trainer)
    assert (api.export(run_dir=run, out=tmp_path / "bundle") / "inference.py").exists()

    train(**options | {"max_steps": 9}, callbacks=[api.RunRecorder()], ckpt_path=run / "pretrain/last.ckpt")
    assert [line["step"] for line in read_lines(run / "pretrain/metrics.jsonl") if "val_loss" in line] == [3, 6, 7, 9]


def test_a_recorded_run_is_locked_and_ends_on_finish(train, tmp_path):
    def other_commands(trainer, *_):
        if trainer.global_step == 3:
            with pytest.raises(ValueError, match="Another command"):
                train(callbacks=[api.RunRecorder()])
            api.fit(run_dir=tmp_path / "run", stage="pretrain", finish=True)

    options = {"max_steps": 100, "val_check_interval": 2, "check_val_every_n_epoch": None}
    trainer = train(**options, callbacks=[api.RunRecorder(), LambdaCallback(on_train_batch_start=other_commands)])
    assert 3 < trainer.global_step < 20


def test_the_recorder_keeps_a_run_that_stops_early_or_never_validates(train, tmp_path):
    stopping = EarlyStopping("val_loss", min_delta=100, patience=1)
    train(val_check_interval=2, check_val_every_n_epoch=None, callbacks=[recorder := api.RunRecorder(), stopping])
    assert read_json(tmp_path / "run/pretrain/summary.json")["steps"] == 4
    train(max_steps=2, limit_val_batches=0, callbacks=[recorder])
    comparison = api.report(tmp_path / "run", tmp_path / "run/pretrain.old-1", out=tmp_path / "both.html")
    assert "2 runs compared" in comparison.read_text("utf-8")
