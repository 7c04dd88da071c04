"""Change the loss, here by label smoothing: python examples/custom_loss.py [STEPS]"""

import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from niels_gpt import api


class SmoothedModule(api.PretrainModule):
    def compute_loss(self, batch: Any) -> Tensor:
        """The sum over the micro-batch. The module divides it by the tokens of the whole step."""
        return F.cross_entropy(self.logits(batch), self.targets(batch), label_smoothing=0.1, reduction="sum")


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
summaries = api.fit("quickstart", stage="pretrain", module=SmoothedModule, run_dir="runs/smoothed", steps=steps)
print(f"val_loss, which is never smoothed: {summaries['pretrain']['val_loss']:.3f}")
