"""What the tests under a stock Trainer share. Its fixtures are in `conftest.py`."""

import lightning as L
import torch
from helpers import weights
from lightning.pytorch.callbacks import LambdaCallback

CLASSES = {"pretrain": ("PretrainModule", "PretrainDataModule"), "sft": ("SFTModule", "SFTDataModule")}


def assert_same_weights(one, other, atol=0.0):
    one, other = (each.model.state_dict() if isinstance(each, L.Trainer) else weights(each) for each in (one, other))
    torch.testing.assert_close(one, other, atol=atol, rtol=0)


def logged(name, values):
    """Notes the metric after each optimizer step."""

    def note(trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            values.append(float(trainer.callback_metrics[name]))

    return LambdaCallback(on_train_batch_end=note)
