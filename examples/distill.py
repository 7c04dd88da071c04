"""Learn from a teacher of the same tokenizer: python examples/distill.py TEACHER STUDENT CHATS [STEPS]

TEACHER is a checkpoint of SFT. STUDENT is any model that `--init` takes, such as a smaller one that was pretrained
with the same --data-dir.
"""

import sys
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor

from niels_gpt import api

TEMPERATURE, TEACHER_SHARE = 2.0, 0.7


class DistilledModule(api.SFTModule):
    def __init__(self, settings: Any, teacher_path: str) -> None:
        super().__init__(settings)
        teacher = api.SFTModule.load_from_checkpoint(teacher_path).eval().requires_grad_(False)
        if teacher.model.config.vocab_size != self.model.config.vocab_size:
            raise ValueError("The teacher and the student need the same tokenizer.")
        self.teachers = [teacher]  # in a list, so that neither the optimizer nor the checkpoints take its weights

    def compute_loss(self, batch: Any) -> Tensor:
        """The sum over the micro-batch. The module divides it by the tokens of the whole step."""
        logits = self.logits(batch)
        with torch.no_grad():
            taught = self.teachers[0].to(self.device).logits(batch)
        ours, theirs = (F.log_softmax(each / TEMPERATURE, dim=-1) for each in (logits, taught))
        # The square keeps the gradient as large as at a temperature of 1.
        soft = F.kl_div(ours, theirs, log_target=True, reduction="sum") * TEMPERATURE**2
        hard = F.cross_entropy(logits, self.targets(batch), reduction="sum")
        return TEACHER_SHARE * soft + (1 - TEACHER_SHARE) * hard


teacher_path, student, chats, *steps = sys.argv[1:]
settings = api.load_settings(stage="sft", init=student, chat=chats, run_dir="runs/distilled")
trainer = L.Trainer(max_steps=int(steps[0]) if steps else 200, default_root_dir="runs/distilled")
trainer.fit(DistilledModule(settings, teacher_path), datamodule=api.SFTDataModule(settings))
trainer.save_checkpoint("distilled.ckpt")
print(f"val_loss, on the chats' own answers: {trainer.callback_metrics['val_loss']:.3f}")
