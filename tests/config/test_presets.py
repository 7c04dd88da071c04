from dataclasses import replace

import pytest
import torch

from niels_gpt import api
from niels_gpt.config.settings import model_config
from niels_gpt.data.sources import active_sources
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.measure import time_step
from niels_gpt.training.speed import count_parameters


@pytest.mark.parametrize(("name", "millions"), [("mac-16gb", 31.5), ("gpu-24gb", 124.6), ("node-8gpu", 345.4)])
def test_a_preset_has_its_stated_size_and_trains_at_micro_batch_1(tmp_path, monkeypatch, name, millions):
    # The blocks are alike, so one stands for all. Muon's update of even one takes a core seconds at the larger sizes.
    changes = {
        "pretrain.seq_len": 8,
        "pretrain.batch_size": 1,
        "pretrain.optimizer": "adamw" if millions > 100 else "muon",
    }
    settings = api.load_settings(name, run_dir=tmp_path, overrides=changes)
    assert all(active_sources(settings, stage) for stage in ("pretrain", "sft"))
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda _: None)  # seconds of work that `new_model` redoes
    config, precision = model_config(settings), PrecisionConfig(torch.device("cpu"), "fp32")
    assert round(count_parameters(config) / 1e6, 1) == millions
    model = time_step(replace(config, n_layers=1), settings.pretrain, precision, 0).model
    assert all(block.mlp.w2.weight.any() for block in model.blocks)  # they began at zero
