"""The table of stages. A new stage is a record here, a section of the settings, and a file in `training/`."""

from dataclasses import dataclass, field
from typing import Any, Literal

StageName = str
Content = Literal["text", "chat", "preferences", "prompts"]
UNITS: dict[Content, str] = {"text": "documents", "chat": "chats", "preferences": "pairs", "prompts": "prompts"}


@dataclass(frozen=True)
class StageSpec:
    name: StageName  # of its section of the settings, and of its folder
    title: str  # in a sentence
    content: Content  # what its sources hold. Its flags are --CONTENT and --val-CONTENT
    budget: dict[str, Any]  # if the settings give none
    time_share: float  # of a --time that covers several stages
    budget_within_time: dict[str, Any] = field(default_factory=dict)  # what may then end it sooner
    starts_from: StageName | None = None  # that stage's best checkpoint; with None it may start from random weights
    optional: bool = False  # then `all` includes it only if it has sources
    metric: Literal["loss", "reward"] = "loss"  # what users are shown, from `train_METRIC` and `val_METRIC`
    unit: str = "nats per token"  # of that metric

    def shown(self, val_loss: float) -> str:
        """Return the metric that a validation loss stands for. With a reward, the loss is that reward negated."""
        return f"{0.0 - val_loss if self.metric == 'reward' else val_loss:.3f}"


STAGES = {
    stage.name: stage
    for stage in (
        StageSpec(
            name="pretrain",
            title="pretraining",
            content="text",
            budget={"steps": 1000},
            time_share=0.9,
        ),
        StageSpec(
            name="sft",
            title="SFT",
            content="chat",
            budget={"epochs": 3.0},
            time_share=0.1,
            budget_within_time={"epochs": 3.0},
            starts_from="pretrain",
        ),
        StageSpec(
            name="dpo",
            title="DPO",
            content="preferences",
            budget={"epochs": 1.0},
            time_share=0.1,
            budget_within_time={"epochs": 1.0},
            starts_from="sft",
            optional=True,
            unit="nats per pair",
        ),
        StageSpec(
            name="grpo",
            title="GRPO",
            content="prompts",
            budget={"steps": 100},
            time_share=0.3,
            starts_from="dpo",
            optional=True,
            metric="reward",
            unit="mean per answer",
        ),
    )
}
