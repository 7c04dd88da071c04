"""What `auto` chooses for a stage that starts from a trained model, from its data, the machine and the budget."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from niels_gpt.common.console import format_count
from niels_gpt.config.files import flattened, merged, overridden, without_withdrawn
from niels_gpt.config.rewards import EXACT_MATCH
from niels_gpt.config.settings import Settings, check_together
from niels_gpt.config.stages import STAGES, UNITS, StageName
from niels_gpt.data.examples import even_picks
from niels_gpt.data.labels import are_labels, label_key, prompts_of, stage_chats
from niels_gpt.data.word_tokens import can_add_words, spells_out
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.records import AutoRecord
from niels_gpt.runs.run_config import RunConfig
from niels_gpt.runtime.chat_format import END_THINK, Message, common_prefix_length
from niels_gpt.runtime.errors import UserError
from niels_gpt.training.distributed import parallel_devices
from niels_gpt.training.measure import flops_per_token
from niels_gpt.training.speed import block_flops_per_second

SURVEYED_CHATS, ENCODED_CHATS = 50_000, 100
SHARE_IN_STEPS = 0.7  # of the budget, at the speed of a bare block
FEWEST_STEPS, TASK_STEPS = 40, 120  # a budget in time gets smaller batches rather than fewer steps
EPOCHS, EPOCHS_AT_ONE_CHAT = (2, 8), 54  # at least and at most; they fall with the square root of the chats
LABEL_STEPS, LABEL_EPOCHS, MOST_LABEL_LAYERS = 300, (8, 30), 3
MANY_LABELS, FEW_ROWS_PER_LABEL, DROPOUT_FROM_EPOCHS = 200, 10, 4
KNOWN_WORDS_LR, NEW_WORDS_LR = 0.07, 0.35  # of a classifier's embedding, relative to the size of its weights
LORA_RANK, LORA_LR, TASK_LORA_RANK = 32, 2e-3, 16
TASK_LORA_LR = {"muon": (0.015, 1.0), "adamw": (5e-3, 12.0)}  # the B matrices' learning rate, and `lora_lr_ratio`
# A task has few steps, and at the usual momentum each would go on along gradients that are out of date.
TASK_LORA = {"momentum": 0.7, "warmup_steps": 4, "decay_fraction": 1.0, "lora_int8": True}
SHORT_ANSWER = 64  # tokens. Longer ones are hardly ever right word for word
SECONDS_PER_VALIDATION, STEPS_PER_VALIDATION = 200, 100  # at least
VALIDATION_SHARE, VALIDATION_TOKENS = 0.04, (256, 8192)
GRPO_STEPS = 60
GRPO_LR, GRPO_LR_AT_ONE_STEP = (3e-4, 1e-3), 6e-3  # at least and at most; it falls with the square root of the steps
NEW_TOKENS, VALIDATION_PROMPTS = (32, 256), (32, 128)  # at least and at most
SAMPLING_COST = 1.5  # of a token that is first sampled, against one that is only trained on


def plan_finetuning(
    run_config: RunConfig, stage: StageName, start: SavedModel | None, spent: float = 0
) -> tuple[RunConfig, float | None]:
    """The run config with the choices and, for a budget in time of which `spent` seconds are gone, the speed."""
    values = run_config.settings.model_dump()
    given = {key: value for key, value in flattened(values).items() if key in run_config.given}
    earlier = {key: value for key, value in run_config.auto.chosen.items() if key in (stage, "model")}
    values = without_withdrawn(values, earlier, overridden({}, given))
    settings = run_config.settings.with_values(values)
    assert start
    rule = _Rule(settings, stage, start, given, spent)
    rule.choose()
    if kept := sorted(rule.values.keys() & given.keys()):
        rule.reasons.append("As you set them: " + ", ".join(f"{key}={given[key]}" for key in kept) + ".")
    values = {key: value for key, value in rule.values.items() if key not in given}
    settings = settings.with_values(overridden(settings.model_dump(), values))
    check_together(settings, run_config.stages)
    chosen = merged(run_config.auto.chosen, overridden({"auto": True}, values))
    record = AutoRecord(chosen=chosen, reasons=[_headline(settings, stage, start), *rule.reasons])
    return replace(run_config, settings=settings, auto=record), rule.speed


def _headline(settings: Settings, stage: StageName, start: SavedModel) -> str:
    """Return the plan's first line, which is for a newcomer."""
    if stage == "sft" and settings.sft.label_layers:
        return "A small classifier, which learns to choose one of your labels."
    size = format_count(sum(each.numel() for each in start.model.parameters()), digits=3)
    return f"A trained model of {size} parameters, which goes on to learn from your {UNITS[STAGES[stage].content]}."


@dataclass
class _Rule:
    settings: Settings
    stage: StageName
    start: SavedModel
    given: dict[str, Any]  # by dotted key
    spent: float
    values: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    speed: float | None = None  # tokens a second

    def choose(self) -> None:
        self.options, self.config = self.settings.stage(self.stage), self.start.model.config
        self.seconds = max(self.options.time - self.spent, 1) if self.options.time else math.inf
        if STAGES[self.stage].content == "text":
            tokens = self._affordable(flops_per_token(self.config, self.config.vocab_size, 512))
            length = min(_power_of_two(tokens / FEWEST_STEPS, 128, 2048), self.config.max_seq_len)
            length = self._set("seq_len", length)
            self._add_steps(tokens / length, 4, FEWEST_STEPS, f"sequences of {length:,} tokens")
            return None
        self.chats = stage_chats(self.settings, self.stage, SURVEYED_CHATS)
        if STAGES[self.stage].content == "prompts":
            return self._add_sampling()
        is_task = self.stage == "sft" and self.settings.sft.task
        if self.stage == "sft" and (self.given.get("sft.label_layers") or self.start.tokenizer.chat_format.labels):
            return self._add_classifier()
        if is_task and len({str(chat[-1]) for chat in self.chats}) == 1 < len(self.chats):
            raise UserError("Every row has the same answer, so there is nothing to learn. Check --answer-column.")
        ruled_out = "sft.label_layers" in self.given or self.given.get("sft.lora_rank") or self.settings.code
        may_specialise = is_task and self.start.runs_in_a_bundle and not ruled_out
        if may_specialise and are_labels(self.chats):
            return self._add_classifier()
        if may_specialise:
            self.reasons.append(
                "The answers do not look like labels, which are short, repeat often and are not copied from the "
                "prompt. If they are labels, give --set sft.label_layers=2."
            )
        self._add_generating(is_task)

    def _set(self, key: str, value: Any) -> Any:
        """Choose a value, and return the one that holds, which may be the user's own."""
        self.values[key := f"{self.stage}.{key}"] = value
        return self.given.get(key, value)

    def _set_lora_lr(self, lr: float, uses_lora: bool, key: str = "lr") -> None:
        """Choose LoRA's learning rate, which is lower for an imported model whose weights are small."""
        factor = self.start.base.get("lr_factor", 1) if self.start.base else 1
        self._set(key, float(f"{lr * factor:.2g}") if uses_lora else None)

    @cached_property
    def _flops(self) -> float:
        one_device = block_flops_per_second(self.settings, self.stage, self.config)
        return one_device * parallel_devices(self.settings) * SHARE_IN_STEPS

    def _affordable(self, flops_per_token: float) -> float:
        """How many tokens the budget allows."""
        self.speed = self._flops / flops_per_token if self.options.time else None
        return self.seconds * (self.speed or 1)

    def _lengths(self) -> tuple[float, float]:
        """The tokens that a chat adds to a step, and those of its answers."""
        tokenizer = self.start.tokenizer
        some: list[list[Message]] = [self.chats[at] for at in even_picks(len(self.chats), ENCODED_CHATS)]
        encoded = [tokenizer.chat_format.encode_chat(chat, tokenizer.encode) for chat in some]
        shared = min(min(common_prefix_length(ids, encoded[0][0]), mask.index(True) - 1) for ids, mask in encoded)
        answers = fmean(sum(mask) for _, mask in encoded)
        rejected = answers * ("rejected" in some[0][-1])
        return fmean(len(ids) - shared for ids, _ in encoded) + rejected, answers + rejected

    def _add_generating(self, is_task: bool) -> None:
        (length, answers), count = self._lengths(), len(self.chats)
        epochs = float(np.clip(round(EPOCHS_AT_ONE_CHAT / count**0.5), *EPOCHS))
        if self.stage == "sft":
            self._set("label_layers", None)
            self._set("best_by", "exact_match" if is_task and answers <= SHORT_ANSWER else "loss")
            self._set("max_repeats", float(max(4, epochs)))
        lora, is_open = bool(self.options.lora_rank), not (self.options.steps or self.options.time)
        is_little = self.stage == "sft" and is_open and epochs > EPOCHS[0]
        if is_task or (is_little and self.start.base):  # LoRA is quicker, and forgets less at a high learning rate
            lora = bool(rank := self._set("lora_rank", TASK_LORA_RANK if is_task else LORA_RANK))
            if is_task and lora:
                self._add_task_lora()
            else:
                self._set_lora_lr(LORA_LR, lora)
            self.reasons.append(
                f"The model learns to write the answers, with {f'LoRA of rank {rank}' if lora else 'all weights'}."
            )
        if is_task:
            self._set("replay", 0.0)
            if self.seconds < SECONDS_PER_VALIDATION:  # the final test shows answers too
                self._set("sample_prompts", [])
            epochs = self._set("max_epochs", float(max(4, epochs))) or math.inf
        elif self.stage == "sft" and is_open:
            epochs = self._set("epochs", epochs) or epochs
            self.reasons.append(f"{epochs:g} epochs over the {count:,} chats. Small data sets need more epochs.")
        else:
            epochs = self.options.epochs or math.inf
        tokens = self._affordable(flops_per_token(self.config, self.config.vocab_size * answers / length, length, lora))
        chats = min(tokens / length, epochs * count)
        steps = TASK_STEPS if is_task or is_little else FEWEST_STEPS
        if is_task and self.options.time:  # a step of fewer than four chats takes nearly as long as one of four
            steps = int(np.clip(chats / 4, FEWEST_STEPS, steps))
        self._add_steps(chats, 32 if is_task else 8, steps, UNITS[STAGES[self.stage].content])

    def _add_task_lora(self) -> None:
        """Choose how LoRA learns a task in few steps. Muon has been tried only on the stock layers."""
        is_stock = not (self.config.transformers or self.settings.code)
        lr, ratio = TASK_LORA_LR[self._set("optimizer", "muon" if is_stock else "adamw") or "adamw"]
        self._set_lora_lr(lr, uses_lora=True)
        if "sft.lr" not in self.given:  # AdamW trains the embeddings of any new tokens, even under Muon.
            for key in ("embedding_lr", "head_lr"):
                self._set_lora_lr(TASK_LORA_LR["adamw"][0], uses_lora=True, key=key)
        for key, value in (TASK_LORA | {"lora_lr_ratio": ratio}).items():
            self._set(key, value)

    def _add_sampling(self) -> None:
        """Choose GRPO's longest answer, its prompts in a step, and how many it validates on."""
        options, tokenizer = self.settings.grpo, self.start.tokenizer
        rank = self._set("lora_rank", LORA_RANK)  # a step is quicker, and so is a checkpoint
        self._set("warmup_steps", 2)
        some = [self.chats[at] for at in even_picks(len(self.chats), ENCODED_CHATS)]
        prompt = fmean(len(tokenizer.chat_format.encode_prompt(chat[:-1], tokenizer.encode)) for chat in some)
        flops = flops_per_token(self.config, self.config.vocab_size, prompt, bool(rank))
        tokens = self._affordable(flops * SAMPLING_COST)
        cap = self._set("max_new_tokens", self._longest_answer(some, tokens))
        self.reasons.append(
            f"Each prompt gets {options.num_generations} answers of up to {cap:,} tokens, and the model learns from "
            f"them with {f'LoRA of rank {rank}' if rank else 'all weights'}."
        )
        group = prompt + options.num_generations * cap / 2  # most answers stop sooner
        steps = self._add_steps(tokens / group, 16 if options.time else options.batch_size, GRPO_STEPS, "prompts")
        self._set_lora_lr(float(np.clip(GRPO_LR_AT_ONE_STEP / steps**0.5, *GRPO_LR)), bool(rank))
        answered = np.clip(2 * VALIDATION_SHARE * tokens / (prompt + cap / 2), *VALIDATION_PROMPTS)
        self._set("eval_tokens", math.ceil(answered * prompt))

    def _longest_answer(self, chats: list[list[Message]], tokens: float) -> int:
        """GRPO's cap on an answer. It leaves room for the right answers, and for as much more as `tokens` allow."""
        options, tokenizer = self.settings.grpo, self.start.tokenizer
        needed = math.ceil(1.25 * max(len(tokenizer.encode(chat[-1]["content"])) for chat in chats)) + 2
        if EXACT_MATCH not in options.rewards:  # the other functions may never look at the right answers
            needed = min(needed, NEW_TOKENS[1])
        if tokenizer.runtime.token_to_id(END_THINK) is not None and self.settings.enable_thinking is not False:
            return needed + NEW_TOKENS[1]  # the model thinks before it answers
        if options.rewards == [EXACT_MATCH]:
            return needed
        # At this cap, the usual number of steps with two prompts each fits the budget, even if no answer stops sooner.
        return max(needed, _power_of_two(tokens / GRPO_STEPS / 2 / options.num_generations, *NEW_TOKENS))

    def _add_classifier(self) -> None:
        count, config, tokenizer = len(self.chats), self.config, self.start.tokenizer
        some = [self.chats[at] for at in even_picks(count, ENCODED_CHATS)]
        length = fmean(sum(len(tokenizer.encode(turn["content"])) for turn in chat[:-1]) + 3 for chat in some)
        size = _power_of_two(count / 16, 4, 32)
        epochs = float(np.clip(round(LABEL_STEPS * size / count), *LABEL_EPOCHS))
        spelled = {chat[-1]["content"] for chat in self.chats}
        labels, is_new = len(set(map(label_key, spelled))), not tokenizer.chat_format.labels

        def rows(layers: int) -> float:
            """How many rows the budget allows at this depth. The last layer has no MLP."""
            flops = flops_per_token(config, 0, length) / config.n_layers * layers - 18 * config.d_model * config.d_ff
            return self._affordable(flops) / length

        needs_words = is_new and can_add_words(tokenizer) and spells_out(tokenizer, prompts_of(some))
        adds_words = self._set("label_word_tokens", needs_words)
        # One layer is a bag of words. It does best where the pretrained layers cannot read the language, and where
        # many labels have a few rows each, which deeper models learn by heart.
        is_bag_of_words = adds_words or (labels > MANY_LABELS and count < FEW_ROWS_PER_LABEL * labels)
        depths = range(1 if is_bag_of_words else min(config.n_layers, MOST_LABEL_LAYERS), 0, -1)
        # The second layer, with which word order counts, is worth many epochs. A third is worth fewer.
        layers = next((n for n in depths if rows(n) >= count * (2 if n > 2 else 1)), 1)
        layers = self._set("label_layers", layers if is_new else config.n_layers)
        variants = f" (in {len(spelled):,} spellings)" if len(spelled) > labels else ""
        self.reasons.append(
            f"The answers are {labels:,} labels{variants}, so this trains a specialist that does nothing but "
            f"choose one. It has {layers} of the starting model's layers."
        )
        if adds_words:
            self.reasons.append("The tokenizer gains words that recur in your rows, which it would only spell out.")
        embedding = (self.start.model.tok_emb or self.start.model.lm_head).weight.detach()
        factor = NEW_WORDS_LR if adds_words else KNOWN_WORDS_LR
        self._set("embedding_lr", float(f"{factor * embedding[:: len(embedding) // 1000 + 1].std():.2g}"))
        epochs = self._set("max_epochs", epochs) or math.inf
        self._set("max_repeats", min(epochs, 100.0))
        self._set("lora_rank", None)
        trained_rows = min(rows(layers), epochs * count)
        self.values["model.dropout"] = 0.1 if trained_rows > DROPOUT_FROM_EPOCHS * count and layers > 1 else 0.0
        self._add_steps(trained_rows, size, 1, "rows", VALIDATION_TOKENS[1] * 2)

    def _add_steps(self, rows: float, most: int, fewest_steps: int, unit: str, scored: int | None = None) -> float:
        """Choose the batch size and the validations, and return the steps. The budget allows so many `rows`."""
        size = most if self.options.steps else _power_of_two(rows / fewest_steps, self.settings.devices, most)
        size = self._set("batch_size", size)
        steps = min(self.options.steps or math.inf, math.ceil(min(rows, 2**40) / size))
        # A short stage has too few held-out rows to choose a better checkpoint than its last.
        count = int(np.clip(min(self.seconds / SECONDS_PER_VALIDATION, steps / STEPS_PER_VALIDATION), 1, 10))
        affordable = 3 * VALIDATION_SHARE * self.seconds * (self.speed or 1) / (count + 1)  # no backward pass
        self._set("eval_tokens", scored or int(np.clip(affordable, *VALIDATION_TOKENS)))
        # The number of steps is an estimate, and the last one is always validated.
        self._set("eval_every", None if count == 10 else math.ceil(steps / count * (1 + bool(self.speed) / count)))
        known = f"About {steps:,} steps" if rows < math.inf or self.options.steps else "Steps"
        self.reasons.append(
            f"{known} of {size} {unit}, validated {f'up to {count} times' if count > 1 else 'at the end'}."
        )
        return max(steps, 1)


def _power_of_two(wanted: float, least: int, most: int) -> int:
    return max(least, min(most, 2 ** round(math.log2(np.clip(wanted, 1, 2**20)))))
