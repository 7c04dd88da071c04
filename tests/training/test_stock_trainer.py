"""The modules under a Trainer of the user's own."""

import csv
import json
import math
import shutil
import signal
import time

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, SHORT_CUTS, TINY, command, poison_gradient, python, read_json, read_lines
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from stock_trainer import CLASSES, assert_same_weights, logged

from niels_gpt import api
from niels_gpt.training.speedups import shared_updates

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize(("stage", "changes"), [("pretrain", SHORT_CUTS), ("sft", {}), ("sft", {"sft.lora_rank": 2})])
def test_a_stock_trainer_and_fit_reach_the_same_weights_however_a_step_is_split(
    train, flags, tmp_path, monkeypatch, stage, changes
):
    monkeypatch.setattr(shared_updates, "UPDATE_EVERY", 3)
    api.fit(**flags(stage, changes, run="fitted"))
    assert_same_weights(train(stage, changes), tmp_path / "fitted" / stage / "last.ckpt", atol=1e-5)
    for parts in (3, 7):  # the second is more than the step has sequences
        split = train(stage, changes, accumulate_grad_batches=parts)
        assert split.global_step == 8
        assert_same_weights(split, tmp_path / "fitted" / stage / "last.ckpt", atol=2e-3)


@pytest.mark.parametrize("budget", [{"max_steps": 10}, {"max_time": {"minutes": 10}}, {}], ids=str)
def test_the_schedule_spans_the_trainers_budget_or_else_that_of_the_settings(train, monkeypatch, budget):
    now, lrs = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    slow = LambdaCallback(on_before_optimizer_step=lambda *_: now.append(now.pop() + 60))
    changes = {"pretrain.lr": 0.04, "pretrain.decay_fraction": 1.0}
    train(changes=changes, callbacks=[slow, logged("lr", lrs)], accumulate_grad_batches=3, **budget)
    steps = 10 if budget else 8
    assert lrs == pytest.approx([0.04 * (1 - step / steps) for step in range(steps)])


def test_loggers_early_stopping_and_checkpoints_get_the_metrics(train, tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="val_loss")
    trainer = train(
        max_steps=100,
        accumulate_grad_batches=3,
        val_check_interval=6,
        check_val_every_n_epoch=None,
        callbacks=[EarlyStopping("val_loss", min_delta=100, patience=2), best],
        logger=CSVLogger(tmp_path),
        log_every_n_steps=1,
    )
    assert trainer.global_step == 6
    rows = list(csv.DictReader(next(tmp_path.glob("lightning_logs/*/metrics.csv")).read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["train_loss"] and row["lr"]] == [1, 2, 3, 4, 5, 6]
    losses = {int(row["step"]): float(row["val_loss"]) for row in rows if row["val_loss"]}
    assert list(losses) == [2, 4, 6]
    assert float(best.best_model_score) == pytest.approx(min(losses.values()))
    assert float(rows[0]["train_loss"]) == pytest.approx(math.log(400), abs=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_layers_compute_in_the_trainers_precision_and_gradients_are_clipped(train, dtype):
    seen, norms = set(), []

    class Watched(api.PretrainModule):
        def on_train_start(self):
            self.model.blocks[0].mlp.w1.register_forward_hook(
                lambda *call: (self.training and seen.add(call[2].dtype)) or None
            )

        def configure_gradient_clipping(self, *args, **options):
            super().configure_gradient_clipping(*args, **options)
            norms.append(float(torch.nn.utils.get_total_norm([weight.grad for weight in self.parameters()])))

    precision = (
        {"precision": "bf16-mixed"} if dtype == torch.bfloat16 else {"plugins": MixedPrecision("16-mixed", "cpu")}
    )
    trainer = train(module=Watched, max_steps=3, gradient_clip_val=0.01, **precision)
    assert trainer.optimizers[0].defaults["fused"]
    assert seen == {dtype}
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)])
def test_weights_of_another_type_train(train, precision, dtype):
    losses = []
    trainer = train(precision=precision, callbacks=[logged("train_loss", losses)])
    assert {weight.dtype for weight in trainer.model.parameters()} == {dtype}
    assert losses[-1] < losses[0] - 0.1


def test_a_shared_update_moves_the_head_down_the_gradient_of_a_projection_of_its_features(train):
    gradients, before, moves = [], [], []

    def after_backward(trainer, module):
        gradients.append(module.model.lm_head.weight.grad.clone())
        before.append(module.model.lm_head.weight.detach().clone())

    def before_step(trainer, module, optimizer):
        moves.append(module.model.lm_head.weight.detach() - before[-1])

    watcher = LambdaCallback(on_after_backward=after_backward, on_before_optimizer_step=before_step)
    trainer = train(changes=SHORT_CUTS, max_steps=17, callbacks=[watcher])
    assert [bool(move.any()) for move in moves] == [False] * 15 + [True, False]
    features = next(each.features for each in trainer.callbacks if isinstance(each, shared_updates.SharedUpdates))
    left, _, right = torch.linalg.svd(features.T @ sum(gradients[:16]), full_matrices=False)
    assert torch.cosine_similarity(moves[15].flatten(), -(features @ left @ right).flatten(), dim=0) > 0.9


def test_shared_updates_go_on_when_a_module_is_loaded_from_the_checkpoint_that_it_resumes(train, tmp_path):
    saver = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=10, save_top_k=-1)
    whole, path = train(changes=SHORT_CUTS, max_steps=18, callbacks=[saver]), tmp_path / "saved/step=10.ckpt"
    module = api.PretrainModule.load_from_checkpoint(path)
    resumed = L.Trainer(accelerator="cpu", max_steps=18, logger=False, enable_checkpointing=False)
    resumed.fit(module, datamodule=api.PretrainDataModule(module.settings), ckpt_path=path)
    assert_same_weights(resumed, whole, atol=1e-6)


def test_sft_with_every_row_as_a_negative_is_plain_sft_and_with_few_is_not(train):
    changes = [
        {"sft.sampled_softmax": rows, "sft.optimizer": "adamw", "sft.embedding_lr": 0.005}
        for rows in (None, 100_000, 8)
    ]
    plain, every, few = (train("sft", each) for each in changes)
    assert_same_weights(every, plain, atol=1e-4)
    with pytest.raises(AssertionError):
        assert_same_weights(few, plain, atol=1e-4)


def test_an_overflow_in_fp16_leaves_the_weights_and_muons_momentum_alone(train):
    states = []

    def overflow(trainer, module, batch, batch_idx):
        momenta = [state["momentum"] for state in trainer.optimizers[0].state.values() if "momentum" in state]
        states.append([tensor.clone() for tensor in (*module.parameters(), *momenta)])
        if batch_idx == 2:
            poison_gradient(module, math.inf)

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    train(max_steps=5, plugins=plugin, callbacks=[LambdaCallback(on_train_batch_start=overflow)])
    assert len(states[2]) == len(states[0]) + 10
    assert all(map(torch.equal, states[2], states[3]))
    assert not all(map(torch.equal, states[3], states[4]))
    assert plugin.scaler.get_scale() == 128


@pytest.mark.parametrize("stage", CLASSES)
def test_a_resume_ends_in_the_weights_of_an_unbroken_run(train, tmp_path, stage):
    def save(trainer, module, outputs, batch, batch_idx):
        trainer.save_checkpoint(tmp_path / f"{batch_idx + 1}.ckpt")

    changes = SHORT_CUTS | {"model.dropout": 0.1}
    whole = train(stage, changes, accumulate_grad_batches=3, callbacks=[LambdaCallback(on_train_batch_end=save)])
    for batches in (9, 11):  # between steps, and in the middle of one
        assert_same_weights(
            train(stage, changes, accumulate_grad_batches=3, ckpt_path=tmp_path / f"{batches}.ckpt"), whole
        )
    with pytest.raises(ValueError, match="batch_size: 5 -> 4"):
        train(stage, changes | {f"{stage}.batch_size": 4}, ckpt_path=tmp_path / "9.ckpt")


DDP = """
import json, sys, lightning as L
from niels_gpt import api

settings = api.load_settings(**json.loads(sys.argv[1]))
trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", accumulate_grad_batches=2, logger=False)
trainer.fit(api.SFTModule(settings), datamodule=api.SFTDataModule(settings), ckpt_path="11.ckpt")
trainer.save_checkpoint("ddp.ckpt")
"""


def test_two_devices_with_another_accumulation_resume_what_one_saved(train, flags, tmp_path):

    def save(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 10:
            trainer.save_checkpoint(tmp_path / "11.ckpt")

    whole = train("sft", accumulate_grad_batches=3, callbacks=[LambdaCallback(on_train_batch_end=save)])
    (tmp_path / "script.py").write_text(DDP)
    python(
        "script.py", json.dumps(flags("sft"), default=str), cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=600
    )
    assert_same_weights(tmp_path / "ddp.ckpt", whole, atol=1e-3)
    metrics = torch.load(tmp_path / "ddp.ckpt", weights_only=True)["provenance"]["stages"][-1]["figures"]
    assert metrics["val_loss"] == pytest.approx(float(whole.callback_metrics["val_loss"]), abs=1e-3)


@pytest.mark.parametrize(("stage", "changes"), [("pretrain", SHORT_CUTS), ("sft", {"sft.lora_rank": 2})])
def test_a_saved_checkpoint_is_a_model_without_its_run(train, tmp_path, chat_file, stage, changes):
    trainer, file = train(stage, changes), tmp_path / "mine.ckpt"
    trainer.save_checkpoint(file)
    shutil.rmtree(tmp_path / "run")
    loaded = getattr(api, CLASSES[stage][0]).load_from_checkpoint(file)
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)
    command("export", "--model", file, "--format", "transformers", "--out", tmp_path / "out")
    summaries = api.fit(stage="sft", init=file, chat=chat_file, run_dir=tmp_path / "tuned", steps=1, overrides=TINY)
    assert summaries["sft"]["steps"] == 1


def test_validate_fast_dev_run_and_limit_val_batches(train, flags, tmp_path):
    summary = api.fit(**flags(run="fitted"))["pretrain"]
    module = api.PretrainModule.load_from_checkpoint(tmp_path / "fitted/pretrain/last.ckpt")

    def validate(**options):
        trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **options)
        return trainer.validate(module, api.PretrainDataModule(module.settings), verbose=False)[0]["val_loss"]

    assert validate() == pytest.approx(summary["val_loss"], rel=1e-6)
    assert 0 < abs(validate(limit_val_batches=1) - summary["val_loss"]) < 1
    assert train(fast_dev_run=True).global_step == 1
    assert "val_loss" not in train(limit_val_batches=0).callback_metrics


@pytest.mark.parametrize("stage", CLASSES)
def test_a_subclass_changes_the_loss_through_the_supervised_positions(train, stage):
    class Plain(getattr(api, CLASSES[stage][0])):
        def compute_loss(self, batch):
            loss = F.cross_entropy(self.logits(batch), self.targets(batch), reduction="sum")
            return (loss - self.token_log_probs(batch).sum()) / 2

    assert_same_weights(train(stage, module=Plain, accumulate_grad_batches=3), train(stage), atol=2e-3)


def test_our_callbacks_stop_validate_and_save_between_steps_on_a_stock_trainer(train, tmp_path):
    def callbacks():
        stop, guard, checkpoint = api.GracefulStop(), api.DivergenceGuard(), api.RunCheckpoint()
        ours = [api.Schedule(), api.SelfCheck(), stop, guard, api.MetricsWriter(), api.SampleWriter(), checkpoint]
        return [*ours, api.Cadence(checkpoint, stop, guard)]

    changes, folder = {"pretrain.eval_every": 3, "pretrain.log_every": 1}, tmp_path / "run/pretrain"
    ctrl_c = LambdaCallback(on_train_batch_start=lambda *call: call[3] == 12 and signal.raise_signal(signal.SIGINT))
    handler = signal.getsignal(signal.SIGINT)
    train(changes=changes, callbacks=[ctrl_c, *callbacks()], accumulate_grad_batches=3)
    assert signal.getsignal(signal.SIGINT) is handler
    assert torch.load(folder / "last.ckpt", weights_only=True)["global_step"] == 5
    train(changes=changes, callbacks=callbacks(), accumulate_grad_batches=3, ckpt_path=folder / "last.ckpt")
    lines = read_lines(folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, 9))
    assert [line["step"] for line in lines if "val_loss" in line] == [3, 6, 8]
    assert {line["step"] for line in read_lines(folder / "samples.jsonl")} == {3, 6, 8}
    assert_same_weights(folder / "last.ckpt", train(changes=changes, accumulate_grad_batches=3))
    assert read_json(folder / "resolved_settings.json")["record"]["precision"] == "fp32"


def validation_loss(module, datamodule, ckpt_path=None):
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    return trainer.validate(module, datamodule, ckpt_path, verbose=False)[0]["val_loss"]


def test_a_data_module_that_served_another_model_takes_the_loaded_ones_tokenizer(train, flags, tmp_path):
    train().save_checkpoint(tmp_path / "mine.ckpt")
    settings = api.load_settings(**flags(run="other", changes={"tokenizer.vocab_size": 380}))
    used = api.PretrainDataModule(settings)
    used.prepare_data()
    losses = [
        validation_loss(api.PretrainModule.load_from_checkpoint(tmp_path / "mine.ckpt"), datamodule)
        for datamodule in (used, api.PretrainDataModule(settings))
    ]
    assert losses[0] == losses[1]


def test_a_checkpoint_of_the_first_release_is_validated_on_what_it_held_out(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", tmp_path)
    module = api.SFTModule.load_from_checkpoint(tmp_path / "run/sft/last.ckpt")
    expected = read_json(tmp_path / "run/sft/summary.json")["val_loss"]
    assert validation_loss(module, api.SFTDataModule(module.settings)) == pytest.approx(expected, rel=1e-5)


def test_a_checkpoint_is_validated_on_other_data_and_a_second_trainer_begins_a_new_stage(train, flags, tmp_path):
    first = train()
    first.save_checkpoint(file := tmp_path / "mine.ckpt")
    other = api.load_settings(**flags(changes={"pretrain.batch_size": 2}))
    loss = validation_loss(api.PretrainModule(other), api.PretrainDataModule(other), file)
    assert loss == pytest.approx(float(first.callback_metrics["val_loss"]))

    train(module=lambda settings: first.lightning_module, max_steps=2).save_checkpoint(file)
    stages = torch.load(file, weights_only=True)["provenance"]["stages"]
    assert [(stage["figures"]["steps"], stage["figures"]["tokens"]) for stage in stages] == [(8, 1280), (2, 320)]


def test_a_subclass_keeps_its_hyperparameters_and_may_bring_its_own_optimizer(train, tmp_path):
    class Mine(api.PretrainModule):
        def __init__(self, settings, alpha=0.1):
            super().__init__(settings)
            self.save_hyperparameters()

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 8
            return torch.optim.AdamW(self.parameters())

    poison = LambdaCallback(on_train_start=lambda trainer, module: poison_gradient(module, math.nan))
    train(module=lambda settings: Mine(settings, alpha=0.7), callbacks=[poison]).save_checkpoint(tmp_path / "mine.ckpt")
    assert Mine.load_from_checkpoint(tmp_path / "mine.ckpt").hparams.alpha == 0.7  # it refuses weights that are NaN


def test_a_trainer_that_starts_anew_moves_the_earlier_stage_aside(train, tmp_path):
    for steps in (3, 1):
        train(max_steps=steps, callbacks=[api.MetricsWriter(), saver := api.RunCheckpoint(), api.Cadence(saver)])
    for name, steps in (("pretrain.old-1", 3), ("pretrain", 1)):
        assert torch.load(tmp_path / "run" / name / "last.ckpt", weights_only=True)["global_step"] == steps
        assert read_lines(tmp_path / "run" / name / "metrics.jsonl")[-1]["step"] == steps


def test_what_would_cut_a_step_short_or_join_two_is_refused(train):
    with pytest.raises(ValueError, match="multiple of accumulate_grad_batches"):
        train(limit_train_batches=4, accumulate_grad_batches=3)
    with pytest.raises(ValueError, match="accumulation must not change"):
        train(callbacks=[GradientAccumulationScheduler({0: 2})])
