"""Loss, perplexity and bits per byte on the held-out data, for each source and overall."""

from typing import Any

import torch

from niels_gpt.figures import Means
from niels_gpt.training.data_modules import PretrainDataModule
from niels_gpt.training.modules import PretrainModule


@torch.no_grad()
def validate(module: PretrainModule, data_module: PretrainDataModule) -> dict[str, Any]:
    data = data_module.data
    sources = {}
    for name, batches in data_module.val_dataloader().items():
        moved = (module.transfer_batch_to_device(batch, module.device, 0) for batch in batches)
        sums = torch.stack([module.validation_step(batch).cpu().double() for batch in moved]).sum(0)
        sources[name] = Means.of(sums, data.val[name])
    each = {name: sources[name].figures("val_") for name in sorted(sources)}
    return {**Means.weighted(sources, data.val_weights).figures("val_"), "val_sources": each}
