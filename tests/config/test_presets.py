import pytest
import torch

from niels_gpt import api
from niels_gpt.config.settings import model_config
from niels_gpt.data.sources import active_sources
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.measure import time_step


@pytest.mark.parametrize(("name", "millions"), [("mac-16gb", 31.5), ("gpu-24gb", 124.6), ("node-8gpu", 345.4)])
def test_a_preset_has_its_stated_size_and_trains_at_micro_batch_1(tmp_path, monkeypatch, name, millions):
    # Whatever the batch, one update by Muon takes a core half a minute at the second size, and minutes at the third.
    changes = {
        "pretrain.seq_len": 8,
        "pretrain.batch_size": 1,
        "pretrain.optimizer": "adamw" if millions > 100 else "muon",
    }
    settings = api.load_settings(name, run_dir=tmp_path, overrides=changes)
    assert all(active_sources(settings, stage) for stage in ("pretrain", "sft"))
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda _: None)  # seconds of work that `new_model` redoes
    model = time_step(model_config(settings), settings.pretrain, PrecisionConfig(torch.device("cpu"), "fp32"), 0).model
    assert round(sum(map(torch.numel, model.parameters())) / 1e6, 1) == millions
    assert all(block.mlp.w2.weight.any() for block in model.blocks)  # they began at zero
