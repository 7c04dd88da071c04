"""Group relative policy optimisation (GRPO; Shao et al., 2024), with the token-level loss of DAPO (Yu et al., 2025).

A step samples a group of answers to each prompt, and makes those likelier whose reward beats their group's mean.
"""

import math
from collections import Counter, UserList, defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev, stdev
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from niels_gpt.common.console import log
from niels_gpt.config.settings import GRPOSettings
from niels_gpt.data.examples import Example, Prompt
from niels_gpt.data.stage_data import StageData
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.data.varlen import padded_rows, varlen_rows
from niels_gpt.evaluation.loss import Means
from niels_gpt.runs.provenance import weights_sha256
from niels_gpt.runtime.decoder import Answer, decoder_for
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.request import Request
from niels_gpt.runtime.sampling import Sampling
from niels_gpt.training import losses
from niels_gpt.training.batch import MicroBatch, StepTotals
from niels_gpt.training.callbacks.checkpoint import RunCheckpoint
from niels_gpt.training.chat import ChatModule
from niels_gpt.training.datamodule import StageDataModule
from niels_gpt.training.distributed import from_all_ranks
from niels_gpt.training.lora import split_weight
from niels_gpt.training.optim import Recipe
from niels_gpt.training.replay import general_chats
from niels_gpt.training.rewards import RewardError, Scorer, rewards_sha256
from niels_gpt.training.speedups.cpu_kernels import plain_layers
from niels_gpt.training.validation import Metrics

STD_FLOOR = 1e-4  # is added to a group's standard deviation, as in TRL
LR_SHARE = 0.3  # of SFT's default learning rates. At the full rates, a group's answers soon become identical
PADDED_WIDTH = 1024  # of rows with a mask, in which attention costs the square of the width
SAMPLED_ROWS = 256  # answers that are decoded at once, if their KV cache fits
GENERAL_QUESTIONS = 12
PATIENCE = 10  # steps without a signal, before a warning


@dataclass
class GRPOBatch(MicroBatch):
    """It leaves the data module with nothing but `prompts`. The module fills it in, once it has sampled answers."""

    prompts: list[Any] = field(default_factory=list)  # of the whole step, in its first micro-batch
    advantages: Tensor = field(default_factory=lambda: torch.zeros(0))  # (N), of each supervised token's answer
    copies: Tensor = field(default_factory=lambda: torch.zeros(0))  # (N), how often that answer was sampled


class Completion(NamedTuple):
    """One answer of the model, and what each reward function gave it."""

    prompt: list[int]
    ids: list[int]  # with the stop token, if that came
    log_prob: float  # only in validation
    rewards: dict[str, float | None]

    @property
    def reward(self) -> float | None:
        given = [reward for reward in self.rewards.values() if reward is not None]
        return sum(given) if given else None


class Graded(NamedTuple):
    """An answer to train on. It stands for all its copies in its group, and has the sum of their advantages."""

    chat: Example
    advantage: float
    copies: int


def advantages(group: list[Completion]) -> list[float]:
    """By how many standard deviations each answer's reward beats the group's mean. It is 0 without a reward."""
    rewards = [each.reward for each in group if each.reward is not None]
    if len(set(rewards)) < 2:
        return [0.0] * len(group)
    mean, scale = fmean(rewards), stdev(rewards) + STD_FLOOR
    return [0.0 if each.reward is None else (each.reward - mean) / scale for each in group]


def graded(group: list[Completion]) -> list[Graded]:
    sums, copies = dict[tuple[int, ...], float](), Counter(tuple(each.ids) for each in group)
    for each, advantage in zip(group, advantages(group), strict=True):
        sums[tuple(each.ids)] = sums.get(tuple(each.ids), 0) + advantage
    return [Graded(Example.of_answer(group[0].prompt, list(ids)), sums[ids], copies[ids]) for ids in sums]


def reward_metrics(completions: list[Completion], side: str) -> Metrics:
    """The mean reward, that of each function, and the answers' mean length. `side` is "train" or "val"."""
    columns = {
        f"{side}_rewards/{name}": [each.rewards[name] for each in completions] for name in completions[0].rewards
    }
    columns |= {f"{side}_reward": [each.reward for each in completions]}
    columns |= {f"{side}_answer_tokens": [len(each.ids) for each in completions]}
    given = {key: [value for value in values if value is not None] for key, values in columns.items()}
    return {f"{side}_reward": 0.0} | {key: fmean(values) for key, values in given.items() if values}


class GRPODataModule(StageDataModule):
    """Hands out each step's prompts, and collates their answers so that a prompt is computed once for its group."""

    stage, batch_class = "grpo", GRPOBatch
    options: GRPOSettings

    def check(self) -> None:
        Scorer(self.settings, self.data, self.tokenizer)

    def micro_batches(self, step: int) -> list[MicroBatch]:
        self.read_for(step)
        first, *others = self.as_step([], StepTotals(), step)
        return [replace(first, prompts=self.examples(step)), *others]

    def val_dataloader(self) -> UserList[MicroBatch]:
        """Every rank gets the same prompts, and answers its share of them."""
        empty, groups = GRPOBatch.unsupervised(0), self.validation_groups
        return UserList([replace(empty, prompts=some, source=name) for name in self.data.val for some in groups(name)])

    def own_share(self, items: list[Any]) -> list[Any]:
        """This rank's part of the items. Neighbours stay together, since they may share a prompt."""
        _, rank, world_size = self._layout
        return items[rank * len(items) // world_size : (rank + 1) * len(items) // world_size]

    def answered_batches(self, groups: list[list[Completion]], step: int) -> list[MicroBatch]:
        """This rank's micro-batches of a step. Answers without an advantage are left out, unless there is a KL term."""
        answers = [one for group in groups for one in graded(group) if one.advantage or self.options.beta]
        own = self.own_share(answers)
        batches = self.collate([one.chat for one in own], self._layout[0])
        lengths = [int(np.sum(one.chat.supervised)) for one in own]
        of_tokens = np.repeat(np.array([one[1:] for one in own], np.float32).reshape(-1, 2), lengths, axis=0)
        parts = torch.from_numpy(of_tokens).split([batch.supervised for batch in batches])
        batches = [replace(each, advantages=x[:, 0], copies=x[:, 1]) for each, x in zip(batches, parts, strict=True)]

        sampled = [each for group in groups for each in group]
        tokens, world_size = sum(len(each.prompt + each.ids) - 1 for each in sampled), self._layout[2]
        totals = StepTotals(
            loss_count=sum(len(each.ids) for each in sampled),
            supervised=sum(lengths) * world_size,
            tokens=tokens,
            shared=max(tokens - world_size * sum(batch.inputs.numel() for batch in batches), 0),
            mean_length=tokens / len(sampled),
        )
        return self.as_step(batches, totals, step)

    def collate(self, examples: list[Example], max_batches: int) -> list[Any]:
        if self.pads:
            max_tokens, width = self.usual_rows * self.data.seq_len, min(self.data.seq_len, PADDED_WIDTH)
            rows = list(varlen_rows(examples, width))
            size = max(max_tokens // width, math.ceil(len(rows) / max_batches))
            return [GRPOBatch.of(*padded_rows(rows[at : at + size]), bucketed=True) for at in range(0, len(rows), size)]
        longest = max((len(ids) for ids, _ in examples), default=0)
        # Halving the micro-batch saves memory. It costs little speed, since sampling takes much of a step's time.
        max_tokens = max(self.usual_tokens // 2, math.ceil(len(examples) / max_batches) * longest)
        return [GRPOBatch.of(*row) for row in varlen_rows(examples, max_tokens)]


class RewardMeter:
    """Adds up the greedy answers to held-out prompts. The loss is their mean reward, negated."""

    def __init__(self, data: StageData, tokenizer: TextTokenizer) -> None:
        self.weights, self.tokenizer, self.other_metrics = data.val_weights, tokenizer, Metrics()
        self.answers: dict[str, list[Completion]] = defaultdict(list)  # by source, from all ranks

    def compute(self, trainer: Trainer) -> tuple[Metrics, dict[str, Metrics]]:
        by_source, overall = {name: self._metrics(self.answers[name]) for name in sorted(self.answers)}, Metrics()
        for key in dict.fromkeys(key for metrics in by_source.values() for key in metrics):
            names = [name for name in by_source if key in by_source[name]]
            overall[key] = fmean([by_source[name][key] for name in names], [self.weights[name] for name in names])
        answers = [each for some in self.answers.values() for each in some]
        return overall | self.other_metrics | {
            "val_answers": len(answers),
            "val_reward_error": pstdev([each.reward or 0 for each in answers]) / len(answers) ** 0.5,
            "val_commonest_answer": max(Counter(tuple(each.ids) for each in answers).values()) / len(answers),
            "val_cut_off": fmean(each.ids[-1] != self.tokenizer.chat_format.stop_id for each in answers),
        }, by_source

    def _metrics(self, answers: list[Completion]) -> Metrics:
        """Perplexity and bits per byte are those of the model's own answers, and so tell how sure it is."""
        tokens = [token for each in answers for token in each.ids]
        loss, size = -sum(each.log_prob for each in answers) / len(tokens), len(self.tokenizer.decode(tokens).encode())
        metrics = Means(loss, loss, max(size, 1) / len(tokens)).metrics("val_") | reward_metrics(answers, "val")
        return metrics | {"val_loss": 0.0 - metrics["val_reward"]}


class GRPOModule(ChatModule):
    """Samples several answers to each prompt, and makes those likelier that the reward functions prefer."""

    stage = "grpo"
    shown_metrics: ClassVar = {"val_answer_tokens": "answers of {:.0f} tokens", "val_cut_off": "{:.0%} cut off"}
    options: GRPOSettings
    datamodule: GRPODataModule
    meter: Any
    reference: GPT  # the starting model, for the KL term
    _steps_without_signal = 0

    def default_recipe(self) -> Recipe:
        return super().default_recipe().scaled(LR_SHARE)

    def summary_metrics(self) -> dict[str, Any]:
        initial = self.state.initial_val_loss
        completions = self.global_step * self.options.sequences_per_step
        return {"completions": completions, "initial_val_reward": None if initial is None else 0.0 - initial}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.scorer = Scorer(self.datamodule.settings, self.datamodule.data, self.datamodule.tokenizer)

    def on_fit_start(self) -> None:
        if not self.state.tokens:  # validation tells how far the model strays from these answers
            self.state.replayed = general_chats(self, GENERAL_QUESTIONS)
        if self.options.beta:  # it must not become a submodule, which checkpoints would hold
            vars(self)["reference"] = self._open_reference()
        earlier, self.state.rewards_sha256 = self.state.rewards_sha256, rewards_sha256(self.datamodule.settings)
        if earlier not in (None, self.state.rewards_sha256):
            log("The rewards' code has changed, so earlier scores no longer count in the choice of best.ckpt.")
            self.state.initial_val_loss = None
            for callback in self._run_checkpoints():
                callback.state.best = {}

    def _run_checkpoints(self) -> list[RunCheckpoint]:
        return [each for each in self.trainer.callbacks if isinstance(each, RunCheckpoint)]  # type: ignore[attr-defined]

    def on_train_batch_start(self, batch: GRPOBatch, batch_idx: int) -> None:
        """Before a step's first micro-batch, sample and score its answers. This hook runs outside autocast."""
        if batch.prompts:
            size, step = self.options.num_generations, self.global_step
            prompts = [prompt for prompt in batch.prompts for _ in range(size)]
            seeds = np.random.SeedSequence([self.settings.seed, step]).generate_state(len(prompts)).tolist()
            sampled = self._answer(prompts, [Sampling(self.options.temperature, seed=seed) for seed in seeds])
            groups = [sampled[start : start + size] for start in range(0, len(sampled), size)]
            self._batches = self.datamodule.answered_batches(groups, step)
            without_signal = fmean(not any(advantages(group)) for group in groups)
            self._sampled_metrics = reward_metrics(sampled, "train") | {"groups_without_signal": without_signal}
            self._steps_without_signal = self._steps_without_signal + 1 if without_signal == 1 else 0
            if self._steps_without_signal == PATIENCE and self.trainer.is_global_zero:
                log(
                    f"Warning: for {PATIENCE} steps, all answers to a prompt have got the same reward, so nothing is "
                    "learned. If they are all wrong, train on a few right answers with SFT first."
                )
        vars(batch).update(vars(self._batches.pop(0).to(self.device)))

    def _answer(self, prompts: list[Prompt], samplings: list[Sampling]) -> list[Completion]:
        """Answer and score this rank's share of the prompts, and return the answers of all ranks."""
        own, answers = self.datamodule.own_share(prompts), []
        for prompt, sampling in zip(own, self.datamodule.own_share(samplings), strict=True):
            cap = min(self.options.max_new_tokens, self.seq_len - len(prompt.question))
            answers.append(Answer(Request(prompt.question, cap, self.stop_id, sampling, logprobs=not self.training)))
        with self.evaluating(), plain_layers(self.model):
            decoder = decoder_for(self.model, self.precision.profile)
            decoder.max_rows = SAMPLED_ROWS
            list(decoder.run(answers))
        scored: Any
        try:
            rewards = self.scorer.score(own, [answer.ids for answer in answers], self.global_step)
            scored = [
                Completion(answer.request.prompt, answer.ids, sum(answer.logprobs), given)
                for answer, given in zip(answers, rewards, strict=True)
            ]
        except RewardError as error:  # every rank must hear of it, so that they save and stop together
            scored = error
        parts = from_all_ranks(scored, self.trainer.world_size)
        if failure := next((part for part in parts if isinstance(part, RewardError)), None):
            for callback in self._run_checkpoints() if self.global_step else ():
                callback.save(finished=False)
            raise failure
        return [completion for part in parts for completion in part]

    def compute_loss(self, batch: GRPOBatch) -> Tensor:  # type: ignore[override]
        """The loss, summed over the answers' tokens.

        Each step trains once on answers that it has just sampled. So PPO's ratio is 1, and is never clipped.
        """
        if not self.options.beta and self.model.has_plain_logits:
            # This gives the same value and gradients as the lines below, in one pass over the logits.
            hidden = batch.hidden_states(self.model)[: batch.supervised] / self.options.temperature
            head, rows = split_weight(self.model.lm_head)
            loss = losses.summed_loss(hidden, head, self.targets(batch), trained_rows=rows, weights=batch.advantages)
            return loss - loss.detach() - batch.advantages.sum()
        log_probs, each = self._log_probs(self.model, batch), -batch.advantages
        if self.options.beta:
            gap = self._log_probs(self.reference, batch) - log_probs
            each = each + self.options.beta * batch.copies * (gap.exp() - gap - 1)  # an estimate of the KL divergence
        return (each * (log_probs - log_probs.detach()).exp()).sum()

    def _log_probs(self, model: GPT, batch: GRPOBatch) -> Tensor:
        hidden = batch.hidden_states(model)[: batch.supervised]
        return losses.token_log_probs(model, hidden, self.targets(batch), self.options.temperature)

    def _open_reference(self) -> GPT:
        model = self.reopen_starting_model().requires_grad_(False)
        if self.state.reference_sha256 not in (None, found := weights_sha256(model)):
            raise UserError("The model that GRPO began from has changed. Put it back, or use --stage grpo --restart.")
        self.state.reference_sha256 = found
        return model

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.step_metrics |= self._sampled_metrics
        if self.logs_steps:
            self._log(self._sampled_metrics)

    def on_validation_epoch_start(self) -> None:
        self.meter = RewardMeter(self.datamodule.data, self.datamodule.tokenizer)

    def validation_step(self, batch: GRPOBatch, batch_idx: int) -> None:  # type: ignore[override]
        self.meter.answers[batch.source] += self._answer(batch.prompts, [Sampling()] * len(batch.prompts))

    def on_validation_epoch_end(self) -> None:
        if chats := [Example.of_answer(*chat) for chat in self.state.replayed or ()]:
            self.meter.other_metrics["val_general_loss"] = self.mean_loss(chats)
        super().on_validation_epoch_end()
