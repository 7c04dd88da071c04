"""Learn from a teacher: python examples/distill.py TEACHER STUDENT CHATS [STEPS]

Both are any model: a run, checkpoint, bundle, Transformers folder or hub id. If they share a tokenizer, the student
learns the teacher's probabilities for the answers in CHATS. If not, the teacher writes those answers anew, and CHATS
must be JSON Lines with `messages`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from niels_gpt import api

TEMPERATURE, TEACHER_SHARE = 2.0, 0.7


class DistilledModule(api.SFTModule):
    def __init__(self, settings: Any, teacher: nn.Module) -> None:
        super().__init__(settings)
        self.teachers: list[Any] = [teacher]  # in a list, so that neither the optimizer nor a checkpoint takes it

    def compute_loss(self, batch: Any) -> Tensor:
        """The sum over the micro-batch. The module divides it by the tokens of the whole step."""
        logits = self.logits(batch)
        with torch.no_grad():
            taught = self.logits(batch, self.teachers[0].to(self.device))
        ours, theirs = (F.log_softmax(each / TEMPERATURE, dim=-1) for each in (logits, taught))
        # The square keeps the gradient as large as at a temperature of 1.
        soft = F.kl_div(ours, theirs, log_target=True, reduction="sum") * TEMPERATURE**2
        hard = F.cross_entropy(logits, self.targets(batch), reduction="sum")
        return TEACHER_SHARE * soft + (1 - TEACHER_SHARE) * hard


def vocabulary(loaded: Any) -> tuple[dict[str, int], int]:
    return loaded.tokenizer.get_vocab(), loaded.model.config.vocab_size


def answered_anew(chats: str, teacher: Any) -> Path:
    """Write the chats with the teacher's last answers in place of their own. One that is cut off is left out."""
    prompts = [json.loads(line)["messages"][:-1] for line in Path(chats).read_bytes().splitlines() if line.strip()]
    with Path("distilled.jsonl").open("w", encoding="utf-8") as file:
        for prompt, result in zip(prompts, teacher.generate(prompts, details=True), strict=True):
            if result["stop_reason"] == "eos":
                answer = {"role": "assistant", "content": result["output_text_for_scoring"]}
                print(json.dumps({"messages": [*prompt, answer]}), file=file)
    return Path(file.name)


teacher_name, student, chats, *steps = sys.argv[1:]
teacher = api.load(teacher_name)
same_tokens = vocabulary(teacher) == vocabulary(api.load(student))
taught_chats = chats if same_tokens else answered_anew(chats, teacher)
settings = api.load_settings(stage="sft", init=student, chat=taught_chats, run_dir="runs/distilled")
module = DistilledModule(settings, teacher.model) if same_tokens else api.SFTModule(settings)
trainer = L.Trainer(max_steps=int(steps[0]) if steps else 200, default_root_dir="runs/distilled")
trainer.fit(module, datamodule=api.SFTDataModule(settings))
trainer.save_checkpoint("distilled.ckpt")
print(f"val_loss, on the answers in {taught_chats}: {trainer.callback_metrics['val_loss']:.3f}")
