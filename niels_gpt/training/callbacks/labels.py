"""Validating a specialist, whose answers are labels."""

from statistics import fmean
from typing import Any

from niels_gpt.common.console import log
from niels_gpt.evaluation.answering import Answerer, fit_calibration
from niels_gpt.evaluation.novelty import fit_novelty
from niels_gpt.evaluation.questions import cached_questions, validation_questions
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.provenance import NoveltyModel
from niels_gpt.training.callbacks.base import StepCallback
from niels_gpt.training.classifier import ClassifierModule

NOVELTY_ROWS, NOVELTY_TOKENS = 1000, 16_384  # the most training data that the novelty model is fitted on


class LabelAccuracy(StepCallback):
    """Adds `val_exact_match`, which then chooses the best checkpoint, and fits the model's confidence.

    The loss would choose worse: it rises with a few sure mistakes while ever more rows come out right.
    """

    def on_validation_end(self, *_: Any) -> None:
        module, trainer = self.module, self.trainer
        if not (trainer.global_step and module.val_metrics and isinstance(module, ClassifierModule)):
            return
        with module.eager():
            measured = trainer.strategy.broadcast(self._measure() if trainer.is_global_zero else None)
        assert measured
        module.val_metrics["val_exact_match"], module.state.calibration, module.state.novelty = measured

    def _measure(self) -> tuple[float, tuple[float, float], NoveltyModel]:
        """The accuracy on held-out rows, the calibration on them, and the novelty model."""
        module, data, tokenizer = self.module, self.module.datamodule.data, self.module.datamodule.tokenizer
        answerer = Answerer(SavedModel(module.model, tokenizer), module.precision.profile)
        held_out = validation_questions(data, tokenizer, module.datamodule.eval_tokens)
        said = answerer(held_out)
        right = [one.text in asked.answers for asked, one in zip(held_out, said, strict=True)]
        share, step = fmean(right), self.trainer.global_step
        log(f"{module.stage} step {step:,}: right on {share:.1%} of {len(right):,} held-out rows")

        affordable = int(NOVELTY_TOKENS / fmean(len(question.prompt) for question in held_out))
        trained = cached_questions(data.train, tokenizer, min(NOVELTY_ROWS, affordable + 1))
        novelty = fit_novelty(answerer.label_states(trained), answerer.label_states(held_out))
        return share, fit_calibration([one.confidence or 0 for one in said], right), novelty
