"""The LightningModules. One Lightning batch is one optimizer step; its micro-batches are looped over here.

The module does its own autocast and scaling, because under manual optimisation Lightning's would wrap the update too.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor

from niels_gpt.checkpoint import SavedModel
from niels_gpt.data.packing import IGNORED, Batch
from niels_gpt.figures import loss_sums
from niels_gpt.loss import summed_loss, token_losses
from niels_gpt.runtime.generation import greedy_ids
from niels_gpt.training.optimizer import MuonAdamW
from niels_gpt.training.policy import Policy
from niels_gpt.training.recipe import Recipe
from niels_gpt.training.schedule import Schedule


class PretrainModule(LightningModule):
    """Predicts every next token."""

    def __init__(
        self,
        start: SavedModel,
        policy: Policy,
        recipe: Recipe,
        schedule: Schedule,
        *,
        micro_batch_tokens: int,
        grad_clip: float,
        seed: int,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.tokenizer = start.model.train(), start.tokenizer
        self.model.explicit_mask = policy.explicit_mask
        self.policy, self.recipe, self.schedule, self.scaler = policy, recipe, schedule, policy.scaler()
        self.micro_batch_tokens, self.grad_clip, self.seed = micro_batch_tokens, grad_clip, seed
        self.checkpoint_entries: dict[str, Any] = {}  # Lightning leaves callbacks out of a checkpoint of weights

    def configure_optimizers(self) -> MuonAdamW:
        muon_dtype = torch.bfloat16 if self.policy.precision == "bf16" else torch.float32
        return MuonAdamW(self.recipe.parameter_groups(self.model), muon_dtype, fused=self.policy.device.type != "mps")

    def training_step(self, batch: Batch) -> dict[str, Any]:
        if self.model.config.dropout:  # seeded by the step, so that a resume draws the same masks
            torch.manual_seed(int(np.random.SeedSequence([self.seed, self.global_step]).generate_state(1)[0]))
        loss = torch.zeros((), device=self.device)
        for inputs, targets, positions in batch.micro_batches(self.micro_batch_tokens):
            with self.policy.autocast():
                hidden, targets = self.scored(self.model.hidden_states(inputs, positions), targets)
                # Dividing by the whole step's count makes the update the same for any micro-batch size.
                part = summed_loss(hidden, self.model.lm_head.weight, targets) / batch.supervised
            self.manual_backward(self.scaler.scale(part))
            loss += part.detach()
        return {"loss": loss, **self._update()}

    def _update(self) -> dict[str, Any]:
        (optimizer,) = self.trainer.optimizers
        factor = self.schedule.factor(self.global_step)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        self.scaler.unscale_(optimizer)
        norm = float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.grad_clip))
        if not np.isfinite(norm):
            optimizer.zero_grad()  # the step counts, but changes nothing
        self.optimizers().step()  # type: ignore[union-attr]  # Lightning's wrapper advances global_step
        self.scaler.update()
        optimizer.zero_grad()
        return {"grad_norm": norm, "lr": self.recipe.lr * factor}

    def validation_step(self, batch: Batch) -> Tensor:
        sums = torch.zeros(4, device=self.device)
        for inputs, targets, positions in batch.micro_batches(self.micro_batch_tokens):
            with self.policy.autocast():
                hidden, targets = self.scored(self.model.hidden_states(inputs, positions), targets)
                losses = token_losses(hidden, self.model.lm_head.weight, targets)
            sums += loss_sums(losses, targets, self.stop_id)
        return sums

    def scored(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states (N, C) and targets (N) that go through the head."""
        return hidden.flatten(0, 1), targets.flatten()

    @property
    def stop_id(self) -> int:
        return self.tokenizer.chat_format.document_end

    def prompt_ids(self, prompt: str) -> list[int]:
        """As from the middle of a document: after its opening id, a model of books writes a title page."""
        return self.tokenizer.encode(prompt)

    def sample(self, prompt: str, cap: int) -> str | None:
        """The greedy continuation, or None if the prompt fills the context."""
        ids = self.prompt_ids(prompt)
        if (cap := min(cap, self.model.config.max_seq_len - len(ids))) < 1:
            return None
        profile = "bf16_native" if self.policy.precision == "bf16" else "fp32_native"
        return self.tokenizer.decode(greedy_ids(self.model, ids, cap, self.stop_id, profile))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= self.checkpoint_entries | {"loss_scaler": self.scaler.state_dict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["loss_scaler"]:
            self.scaler.load_state_dict(checkpoint["loss_scaler"])


class SFTModule(PretrainModule):
    """Predicts only the assistant's text and its stop token."""

    def scored(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Prompts skip the head. The count is rounded up, since ever-changing shapes exhaust memory on MPS."""
        hidden, targets = super().scored(hidden, targets)
        supervised = targets != IGNORED
        padding = (0, -int(supervised.sum()) % 32)
        return F.pad(hidden[supervised], (0, 0, *padding)), F.pad(targets[supervised], padding, value=IGNORED)

    @property
    def stop_id(self) -> int:
        return self.tokenizer.chat_format.stop_id

    def prompt_ids(self, prompt: str) -> list[int]:
        return self.tokenizer.chat_format.encode_prompt([{"role": "user", "content": prompt}], self.tokenizer.encode)
