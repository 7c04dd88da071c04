"""A stock Trainer's arguments and callbacks each work, or are refused with what to use instead."""

import pickle

import lightning as L
import pytest
import torch
from helpers import command, read_json
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LambdaCallback,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from stock_trainer import assert_same_weights, logged

from niels_gpt import api

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"callbacks": [StochasticWeightAveraging(1e-2)]}, "Use WeightAveraging"),
        ({"overfit_batches": 2}, "overfit_batches"),
        ({"min_epochs": 2}, "Use min_steps"),
        ({"min_steps": 9}, "larger max_steps"),
        ({"callbacks": [ModelCheckpoint(every_n_epochs=2)]}, "every_n_train_steps"),
        ({"precision": "16-true"}, "16-mixed"),
    ],
    ids=["swa", "overfit_batches", "min_epochs", "min_steps", "every_n_epochs", "16-true"],
)
def test_what_would_be_ignored_or_lose_the_training_is_refused(train, options, cure):
    with pytest.raises(ValueError, match=cure):
        train(**options)


def test_fit_refuses_stochastic_weight_averaging_too(flags):
    with pytest.raises(ValueError, match="Use WeightAveraging"):
        api.fit(**flags(), callbacks=[StochasticWeightAveraging(1e-2)])


def test_weight_averaging_gives_the_mean_and_one_that_never_begins_gives_the_last_weights(train):
    seen = []
    note = LambdaCallback(on_train_batch_end=lambda _, module, *rest: seen.append(module.model.norm_f.weight.clone()))
    averaged = train(callbacks=[note, WeightAveraging()]).model.model
    torch.testing.assert_close(averaged.norm_f.weight, torch.stack(seen).mean(0))
    assert_same_weights(train(callbacks=[EMAWeightAveraging(update_starting_at_step=1000)]), train())


def test_max_epochs_counts_epochs_over_the_data_or_those_that_limit_train_batches_makes(train):
    trainer = train("sft", max_epochs=2)
    chats = sum(row["documents"] for row in trainer.datamodule.data.table.values())
    assert trainer.global_step == -(-2 * chats // 5)
    lrs = []
    changes = {"pretrain.lr": 0.04, "pretrain.decay_fraction": 1.0}
    train(changes=changes, max_epochs=2, limit_train_batches=3, callbacks=[logged("lr", lrs)])
    assert lrs == pytest.approx([0.04 * (1 - step / 6) for step in range(6)])


def test_early_stopping_works_once_min_steps_are_taken(train):
    stop = EarlyStopping("val_loss", min_delta=100, patience=1)
    trainer = train(max_steps=30, min_steps=5, val_check_interval=1, check_val_every_n_epoch=None, callbacks=[stop])
    assert trainer.global_step == 5


def own_optimizer(scheduler_interval=None):
    class Mine(api.PretrainModule):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
            if not scheduler_interval:
                return optimizer
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": scheduler_interval}]

    return Mine


def test_an_own_optimizer_gets_the_schedule_unless_it_brings_a_scheduler(train):
    ours, theirs = [], []
    changes = {"pretrain.decay_fraction": 1.0}
    train(changes=changes, module=own_optimizer(), max_steps=4, callbacks=[logged("lr", ours)])
    train(changes=changes, module=own_optimizer("step"), max_steps=4, callbacks=[logged("lr", theirs)])
    assert ours == pytest.approx([0.5, 0.375, 0.25, 0.125])
    assert theirs == pytest.approx([0.5, 0.25, 0.125, 0.0625])
    with pytest.raises(ValueError, match="'interval': 'step'"):
        train(module=own_optimizer("epoch"))


def test_the_run_of_an_own_trainer_is_finished_names_its_optimizer_and_promises_no_repeat(train, tmp_path):
    train(module=own_optimizer(), callbacks=[api.MetricsWriter(), saver := api.RunCheckpoint(), api.Cadence(saver)])
    run = tmp_path / "run"
    assert read_json(run / "pretrain/summary.json")["steps"] == 8
    assert read_json(run / "pretrain/resolved_settings.json")["record"]["recipe"] == {"optimizer": "SGD"}
    command("report", run)
    assert "Unfinished" not in (run / "report.html").read_text("utf-8")
    command("export", "--run-dir", run, "--out", tmp_path / "bundle")
    card = (tmp_path / "bundle/README.md").read_text("utf-8")
    assert "Training it again" not in card
    assert "had not finished" not in card


def test_the_trained_model_has_the_stock_layers(train):
    trainer = train(precision="bf16-mixed", limit_val_batches=0)
    assert not [layer for layer in trainer.model.modules() if "speedups" in type(layer).__module__]


def test_by_default_each_epoch_is_validated_so_that_early_stopping_can_act(train):
    trainer = train("sft", max_epochs=5, callbacks=[EarlyStopping("val_loss", min_delta=100, patience=1)])
    chats = sum(row["documents"] for row in trainer.datamodule.data.table.values())
    assert trainer.global_step == 2 * -(-chats // 5)


def test_a_trainers_budget_does_not_stick_to_the_data_module_and_the_module_pickles(flags):
    settings = api.load_settings(**flags())
    datamodule, steps = api.PretrainDataModule(settings), []
    for options in ({"fast_dev_run": True}, {}):
        trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **options)
        trainer.fit(module := api.PretrainModule(settings), datamodule)
        steps.append(trainer.global_step)
    assert steps == [1, 8]
    assert pickle.loads(pickle.dumps(module)).state.tokens == module.state.tokens


def test_validation_keeps_to_the_micro_batch_size_of_the_settings(train):
    rows = set()
    note = LambdaCallback(on_validation_batch_start=lambda trainer, module, batch, *_: rows.add(len(batch.inputs)))
    train(changes={"pretrain.micro_batch_size": 2}, max_steps=1, callbacks=[note])
    assert max(rows) == 2
