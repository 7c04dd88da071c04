"""Loss, perplexity and bits per byte on the held-out data, for each source and overall."""

import math
from typing import Any

import torch

from niels_gpt.training.data_modules import PretrainDataModule
from niels_gpt.training.modules import PretrainModule


@torch.no_grad()
def validate(module: PretrainModule, data_module: PretrainDataModule) -> dict[str, Any]:
    data = data_module.data
    sources = {}
    overall = torch.zeros(3, dtype=torch.float64)
    for name, batches in data_module.val_dataloader().items():
        moved = (module.transfer_batch_to_device(batch, module.device, 0) for batch in batches)
        loss, tokens, text_loss, text_tokens = sum(
            module.validation_step(batch).cpu().double() for batch in moved
        ).tolist()  # type: ignore[union-attr]
        # The bytes per token are those of the whole split: exact if all of it was scored, and unbiased if not.
        index = data.val[name].index
        means = loss / tokens, text_loss / text_tokens, float(index["bytes"].sum() / index["text_tokens"].sum())
        sources[name] = _figures(*means)
        overall += data.val_weights[name] * torch.tensor(means, dtype=torch.float64)
    return {**_figures(*overall.tolist()), "val_sources": dict(sorted(sources.items()))}


def _figures(loss: float, text_loss: float, bytes_per_token: float) -> dict[str, float]:
    return {
        "val_loss": loss,
        "val_perplexity": math.exp(min(loss, 700)),
        "val_bits_per_byte": text_loss / math.log(2) / bytes_per_token,
    }
