import math

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from niels_gpt import api
from niels_gpt.data.reading import active_sources
from niels_gpt.training.timing import train_on_random_tokens


@pytest.mark.parametrize(("name", "millions"), [("mac-16gb", 31.5), ("gpu-24gb", 124.6), ("node-8gpu", 345.4)])
def test_a_preset_has_its_stated_size_and_learns_at_micro_batch_1(tmp_path, monkeypatch, name, millions):
    # Whatever the batch, one update by Muon takes a core half a minute at the second size, and minutes at the third.
    changes = {"device": "cpu", "devices": 1, "precision": "fp32", "compile": False, "pretrain.seq_len": 8}
    changes |= {"pretrain.batch_size": 1, "pretrain.optimizer": "adamw" if millions > 100 else "muon"}
    settings = api.load_settings(name, run_dir=tmp_path, overrides=changes)
    assert all(active_sources(settings, stage) for stage in ("pretrain", "sft"))
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda _: None)  # seconds of work that `new_model` redoes
    losses = []

    def note(trainer, module, *_):
        assert round(sum(map(torch.numel, module.parameters())) / 1e6, 1) == millions
        losses.append(module.step_metrics["train_loss"])
        trainer.should_stop = len(losses) == 2

    train_on_random_tokens(settings, LambdaCallback(on_train_batch_end=note))
    assert losses[0] > math.log(settings.tokenizer.vocab_size) - 1
    assert losses[1] < losses[0]
