"""The classes that `niels_gpt.api` offers."""

from niels_gpt.training.callbacks.cadence import Cadence
from niels_gpt.training.callbacks.checkpoint import AtomicCheckpointIO, RunCheckpoint
from niels_gpt.training.callbacks.divergence import DivergenceGuard
from niels_gpt.training.callbacks.logs import MetricsWriter, SampleWriter
from niels_gpt.training.callbacks.recorder import RunRecorder
from niels_gpt.training.callbacks.schedule import Schedule
from niels_gpt.training.callbacks.self_check import SelfCheck
from niels_gpt.training.callbacks.signals import GracefulStop
from niels_gpt.training.classifier import ClassifierModule, LabelAccuracy
from niels_gpt.training.dpo import DPODataModule, DPOModule
from niels_gpt.training.grpo import GRPODataModule, GRPOModule
from niels_gpt.training.pretrain import PretrainDataModule, PretrainModule
from niels_gpt.training.sft import SFTDataModule, SFTModule

__all__ = [
    "AtomicCheckpointIO",
    "Cadence",
    "ClassifierModule",
    "DPODataModule",
    "DPOModule",
    "DivergenceGuard",
    "GRPODataModule",
    "GRPOModule",
    "GracefulStop",
    "LabelAccuracy",
    "MetricsWriter",
    "PretrainDataModule",
    "PretrainModule",
    "RunCheckpoint",
    "RunRecorder",
    "SFTDataModule",
    "SFTModule",
    "SampleWriter",
    "Schedule",
    "SelfCheck",
]
