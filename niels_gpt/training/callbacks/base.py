"""What our callbacks share."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from pydantic import BaseModel

from niels_gpt.runs.folder import Run, StageFolder
from niels_gpt.training.module import StageModule

C = TypeVar("C", bound=Callback)


class State(BaseModel, allow_inf_nan=False):
    """What a callback keeps in checkpoints."""


class StepCallback(Callback):
    """Lightning's hooks come with each micro-batch. `on_step_end` comes with each optimizer step."""

    trainer: Trainer
    module: StageModule
    state: Any = State()

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.trainer, self.module = trainer, pl_module

    def on_train_batch_end(self, *_: Any) -> None:
        if self.module.step_metrics:
            self.on_step_end()

    def on_step_end(self) -> None:
        pass

    @property
    def step_is_logged(self) -> bool:
        step = self.trainer.global_step
        return step % self.module.options.log_every == 0 or step == 1

    @property
    def may_read_metrics(self) -> bool:
        """Whether this step's loss may be read. That waits for a GPU, which then idles until more work reaches it."""
        return self.module.device.type in ("cpu", "mps") or self.step_is_logged  # MPS waits in each step anyway

    def state_dict(self) -> dict[str, Any]:
        return self.state.model_dump()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = self.state.model_validate(state_dict)

    def claim_folder(self) -> StageFolder:
        """Return the stage's folder. If training starts anew, what an earlier Trainer left there is moved aside."""
        folder = Run(self.module.settings.run_dir).stage(self.module.stage)
        if self.trainer.is_global_zero:
            if not self.trainer.global_step:
                folder.move_aside()
            folder.path.mkdir(parents=True, exist_ok=True)
        return folder

    def sibling(self, kind: type[C]) -> C:
        return next(each for each in self.trainer.callbacks if isinstance(each, kind))  # type: ignore[attr-defined]

    def all_reduce_max(self, *values: float) -> list[float]:
        """The maximum of each value over the ranks, so that they all act alike."""
        if self.trainer.world_size == 1:
            return list(values)
        device = "cpu" if "gloo" in dist.get_backend() else self.module.device  # over NCCL, it waits for the GPU
        dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64, device=device), dist.ReduceOp.MAX)
        return tensor.tolist()
