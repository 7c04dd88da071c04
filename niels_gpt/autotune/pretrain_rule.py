"""From a machine, an amount of text and a budget to a model's size and settings, each with its reason.

Nothing here measures or stores. Each table runs from our own measurements at its small end to published values at its
large end. Those are nanochat's: 64 channels a layer, Muon at 0.02, and 8 to 20 tokens a parameter.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from niels_gpt.common.console import format_count, format_duration
from niels_gpt.config.settings import PretrainSettings
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.training.measure import flops_per_token, meta_model, peak_bytes
from niels_gpt.training.optim import OPTIMIZERS
from niels_gpt.training.speedups.sampled_softmax import expected_rows

WIDTH_PER_LAYER = 64  # nanochat's
SMALL_DEPTH = 6  # up to here a model gets a context of 512, and shapes that suit a CPU
COUNTS_DEPTH = 8  # the gain of a start from counts fades, and is known only for runs of up to about this size
SAMPLED_SOFTMAX_DEPTH = 12  # here it saves a seventh of the FLOPs, and the head's share keeps falling
DEPTHS = (*range(1, SMALL_DEPTH), *range(SMALL_DEPTH, 33, 2))
INDUCTION_ROPE_THETA = 100_000.0  # leaves enough low RoPE frequencies for the induction head to match tokens on
TILE = 128  # a GPU's attention and matrix products are at their best on multiples of this
NEGATIVES_PER_CHANNEL = 2  # of a small model. The better a model is, the more it needs
MANY_NEGATIVES = 2048  # for a larger one, and on CUDA, where small groups would leave the GPU waiting for the host
# Between two entries the logarithms are interpolated. Beyond the ends, the nearest entry holds.
LEAST_TOKENS_PER_BLOCK_PARAMETER = {2: 0.2, 3: 4.0, 6: 8.0, 12: 12.0}  # by depth
BATCH_TOKENS = {1e5: 512, 3e5: 1024, 1e6: 2048, 1e7: 4096, 1e9: 2**18, 1e10: 2**20}  # by the tokens of the run
COUNTED_START_LR = {700: 0.03, 5000: 0.02}  # by its steps
COUNTED_TOKENS = {60: 2**24, 240: 2**26}  # by its seconds
EVALUATIONS = {120: 3, 600: 4, 3600: 10, 8 * 3600: 20}  # by its seconds
MEASURED_TOKENS = 6e7  # the longest of our own runs

MEMORY_PER_COUNTED_TOKEN = 128  # bytes, so that counting takes about a quarter of the memory at most
TEXT_BYTES_PER_TOKEN = 3.8
TEXT_BYTES_PER_ENTRY = 250  # of the vocabulary; with less, most tokens are too rare to learn
TOKENIZER_BYTES_PER_SECOND = 4000  # of the budget, so that the tokenizer takes a percent or two of it
HURRIED_SECONDS, HURRIED_VOCABULARY = 100, 16_000  # a larger one takes 10 seconds more to train and to count
MAX_EPOCHS, DROPOUT_EPOCHS, DROPOUT = 16.0, 3.0, 0.1
MAX_EPOCHS_WITHOUT_DROPOUT = 4.0  # for a run that is given more time later
SHARE_IN_STEPS, CLOSING_SECONDS = 0.95, 2.0  # the rest of the time goes to evaluations and checkpoints
USABLE_MEMORY, LEAST_MICRO_BATCH = 0.9, 4  # a model must fit with so many sequences at once
GPU_BATCH_TOKENS, FEWEST_STEPS = 16_384, 500  # a GPU idles on less, but a run must not come down to a few steps
EVALUATION_SHARE, EVALUATION_TOKENS = 0.015, (4096, 2**20)
SHORT_CONTEXT, SHORT_CONTEXT_DEPTH = 128, 3  # by that depth, its gain has faded to 2% of the time
SHARED_UPDATES_RANK = 128  # for text that is read once. A hurried run does not win back the seconds of its SVD
SFT_NEGATIVES = 2048  # with as few as in pretraining, the whole softmax was better
EMBEDDING_BETAS = [0.8, 0.995]  # a rare token's row must remember the size of its last gradient
DECAY_TIMESCALE = 0.5  # the share of a run over which weight decay forgets an update
BLOCK_DECAY, EMBEDDING_DECAY = (0.9, 120), (0.3, 40)  # on repeated text, that takes so many epochs, and at least steps


class Size:
    def __init__(self, depth: int, device: str = "cpu") -> None:
        self.depth, self.small = depth, depth <= SMALL_DEPTH
        self.layers = max(2, depth)  # one layer cannot copy from its context
        self.width = WIDTH_PER_LAYER * depth
        self.head_dim = WIDTH_PER_LAYER if self.small or self.width % TILE else TILE
        multiple = 32 if self.small else TILE
        self.feed_forward = round(self.width * 8 / 3 / multiple) * multiple
        self.context = 512 if self.small else 1024 if depth < 12 else 2048
        self.vocabulary = 32_000  # given enough text and time
        few_negatives = max(256, NEGATIVES_PER_CHANNEL * self.width)
        negatives = few_negatives if self.small and device != "cuda" else MANY_NEGATIVES
        self.negatives = negatives if depth <= SAMPLED_SOFTMAX_DEPTH else None
        self.block_parameters = self.layers * self.width * (4 * self.width + 3 * self.feed_forward)
        self.config = ModelConfig.from_dict(self.model_settings() | {"vocab_size": self.vocabulary}, "The plan")

    def flops_per_token(self, head_rows: int | None = None) -> int:
        trained_rows = expected_rows(self.negatives) if self.negatives else self.vocabulary
        return flops_per_token(self.config, head_rows or trained_rows, self.context)

    def model_settings(self) -> dict[str, Any]:
        return {
            "n_layers": self.layers,
            "d_model": self.width,
            "n_heads": self.width // self.head_dim,
            "d_ff": self.feed_forward,
            "max_seq_len": self.context,
            "tie_embeddings": False,
        } | ({"rope_theta": INDUCTION_ROPE_THETA} if self.depth <= COUNTS_DEPTH else {})


@dataclass(frozen=True)
class Machine:
    name: str
    kind: str  # cpu, cuda or mps
    flops: float  # of one device, in whole steps
    memory_bytes: int  # of one
    devices: int = 1

    @property
    def total_flops(self) -> float:
        return self.flops * (1 if self.kind == "cpu" else self.devices)  # CPU ranks share the cores


@dataclass
class Plan:
    size: Size
    tokens: float
    tokens_per_second: float  # of the budget
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key
    reasons: list[str] = field(default_factory=list)

    def add(self, values: dict[str, Any], reason: str) -> None:
        self.values |= values
        self.reasons.append(reason)


@dataclass(frozen=True)
class Rule:
    machine: Machine
    budget: PretrainSettings
    given: dict[str, Any]  # the user's own settings, by dotted key, which the others must suit
    spent: float = 0.0  # seconds of the budget
    text_bytes: float = math.inf

    def wanted_text_bytes(self) -> float:
        """With more text than this, the plan is the same."""
        size = self._size()
        return max(
            self._tokens(size) * TEXT_BYTES_PER_TOKEN / min(1, self._epochs_allowed),
            size.vocabulary * TEXT_BYTES_PER_ENTRY,
        )

    def plan(self) -> Plan:
        size = self._size()
        plan = Plan(size, tokens := self._tokens(size), self._tokens_per_second(size))
        seconds = tokens / plan.tokens_per_second
        plan.reasons.append(
            f"This machine ({self.machine.name}) trains at {self.machine.total_flops / 1e9:,.0f} GFLOP/s, "
            f"so this is about {format_count(tokens)} tokens in {format_duration(seconds)}."
        )
        self._add_text(plan, size, seconds)
        self._add_model(plan, size, tokens)
        steps = self._add_update(plan, size, tokens)
        self._add_speedups(plan, size, seconds)
        self._add_evaluation(plan, size, tokens, steps, seconds)
        if tokens > MEASURED_TOKENS or self.machine.kind != "cpu":
            plan.reasons.append(
                "This plan is extrapolated. The rule has been tried in CPU runs of up to "
                f"{format_count(MEASURED_TOKENS)} tokens, and beyond them leads to nanochat's published sizes."
            )
        return plan

    def _size(self) -> Size:
        """The deepest model that gets enough tokens for its size, and fits."""
        if depth := self._given_depth():
            return Size(depth, self.machine.kind)
        sizes = [Size(depth, self.machine.kind) for depth in DEPTHS]
        worthwhile = (
            size
            for size in reversed(sizes)
            if self._tokens(size) >= size.block_parameters * _between(LEAST_TOKENS_PER_BLOCK_PARAMETER, size.depth)
            and self._fits_in_memory(size)
        )
        return next(worthwhile, sizes[0])

    def _fits_in_memory(self, size: Size) -> bool:
        needed = peak_bytes(meta_model(size.config), self.machine.kind, "bf16", LEAST_MICRO_BATCH, size.context, False)
        return needed <= self.machine.memory_bytes * USABLE_MEMORY

    @property
    def _max_epochs(self) -> float:
        return self.given.get("pretrain.max_epochs", MAX_EPOCHS) or math.inf

    @property
    def _epochs_allowed(self) -> float:
        return min(self._max_epochs, self.budget.epochs or math.inf)

    @property
    def _text_tokens(self) -> float:
        return self.text_bytes / TEXT_BYTES_PER_TOKEN

    def _given_depth(self) -> int | None:
        width = self.given.get("model.d_model")
        return max(1, round(width / WIDTH_PER_LAYER)) if width else self.given.get("model.n_layers")

    def _seq_len(self, size: Size) -> int:
        return self.given.get("pretrain.seq_len") or min(self.given.get("model.max_seq_len", size.context), 2048)

    def _tokens_per_second(self, size: Size) -> float:
        return self.machine.total_flops * SHARE_IN_STEPS / size.flops_per_token()

    def _tokens(self, size: Size) -> float:
        """What the first of the budgets allows. Steps count at the given batch size, or the usual one for so many."""
        limits = [self._text_tokens * self._epochs_allowed]
        if self.budget.time:
            limits.append(max(self.budget.time - self.spent - CLOSING_SECONDS, 0.1) * self._tokens_per_second(size))
        if steps := self.budget.steps:
            usual = _between({tokens / batch: batch for tokens, batch in BATCH_TOKENS.items()}, steps)
            limits.append(steps * (self.given.get("pretrain.batch_size", 0) * self._seq_len(size) or usual))
        return min(*limits, 1e13)

    def _add_model(self, plan: Plan, size: Size, tokens: float) -> None:
        why = "" if self._given_depth() else " A deeper one would get too few, or not fit in memory."
        values = {f"model.{key}": value for key, value in size.model_settings().items()}
        values["model.max_seq_len"] = max(size.context, self._seq_len(size))
        plan.add(
            values,
            f"Depth {size.depth}: {size.layers} layers of width {size.width}. Its blocks have "
            f"{format_count(size.block_parameters)} parameters, which get {tokens / size.block_parameters:.2g} tokens "
            f"each.{why}",
        )

    def _add_text(self, plan: Plan, size: Size, seconds: float) -> None:
        most = HURRIED_VOCABULARY if seconds < HURRIED_SECONDS else size.vocabulary
        teachable = max(300, int(min(most, self.text_bytes / TEXT_BYTES_PER_ENTRY)))
        vocabulary = self.given.get("tokenizer.vocab_size", teachable)
        affordable = round(seconds * TOKENIZER_BYTES_PER_SECOND, -6)
        # The sample must not shrink with the vocabulary, or a size that was lowered to fit it would fail again.
        sample = int(np.clip(max(affordable, max(vocabulary, teachable) * TEXT_BYTES_PER_ENTRY), 4e6, 32e6))
        why = ", all that this little text can teach" if vocabulary == teachable < most else ""
        plan.add(
            {"tokenizer.vocab_size": vocabulary, "tokenizer.sample_bytes": sample},
            f"A vocabulary of {vocabulary:,}{why}.",
        )
        epochs = plan.tokens / max(self._text_tokens, 1)
        plan.values |= {"pretrain.max_epochs": MAX_EPOCHS_WITHOUT_DROPOUT, "model.dropout": 0.0}
        if epochs > DROPOUT_EPOCHS:
            repeats = max(MAX_EPOCHS, min(self._max_epochs, 2 * epochs))
            plan.add(
                {"model.dropout": DROPOUT, "pretrain.max_epochs": MAX_EPOCHS, "pretrain.max_repeats": repeats},
                f"There is little text ({format_count(self.text_bytes)} bytes), so it is read {epochs:.0f} times. "
                "Dropout and a strong weight decay keep the model from learning it by heart.",
            )
        if plan.tokens >= self._text_tokens * self._max_epochs:
            reason = f"Pretraining ends at pretrain.max_epochs={self._max_epochs:g}, whatever time is left."
            if epochs >= MAX_EPOCHS:
                reason += " More time would hardly make a better model, but more text would."
            plan.reasons.append(reason)

    def _add_update(self, plan: Plan, size: Size, tokens: float) -> float:
        """Choose the batch size, the learning rate and the weight decay, and return the number of steps."""
        wanted = _between(BATCH_TOKENS, tokens)
        if self.machine.kind != "cpu":
            wanted = max(wanted, min(GPU_BATCH_TOKENS * self.machine.devices, tokens / FEWEST_STEPS))
        devices, seq_len = self.machine.devices, self._seq_len(size)
        doublings = max(0, round(math.log2(wanted / seq_len / devices)))
        sequences = self.given.get("pretrain.batch_size", devices * 2**doublings)
        steps = min(self.budget.steps or math.inf, max(1.0, tokens / (sequences * seq_len)))
        lr = self.given.get("pretrain.lr") or float(f"{self._lr(size, steps):.2g}")
        decay = min(0.1, 1 / (lr * steps * DECAY_TIMESCALE))
        if tokens > self._text_tokens:
            steps_per_epoch = self._text_tokens / (sequences * seq_len)
            blocks, embeddings = (
                max(epochs * steps_per_epoch, least) for epochs, least in (BLOCK_DECAY, EMBEDDING_DECAY)
            )
            decay, plan.values["pretrain.table_decay_steps"] = max(decay, 1 / (lr * blocks)), float(round(embeddings))
        decay = float(f"{decay:.2g}")
        plan.add(
            {"pretrain.batch_size": sequences, "pretrain.lr": lr, "pretrain.weight_decay": decay},
            f"About {format_count(steps)} steps of {sequences * seq_len:,} tokens, at a learning rate of {lr:g} with "
            f"a weight decay of {decay:g}. Longer runs take larger batches and lower learning rates.",
        )
        return steps

    def _lr(self, size: Size, steps: float) -> float:
        optimizer = self.given.get("pretrain.optimizer") or "muon"
        if optimizer == "muon" and self._starts_from_counts(size):
            return _between(COUNTED_START_LR, steps)
        return OPTIMIZERS[optimizer].scratch_lr(size.width)

    def _starts_from_counts(self, size: Size) -> bool:
        by_default = size.depth <= COUNTS_DEPTH and not self.given.get("model.tie_embeddings")
        return self.given.get("pretrain.start_from_counts", by_default)

    def _add_speedups(self, plan: Plan, size: Size, seconds: float) -> None:
        seq_len, vocabulary = self._seq_len(size), plan.values["tokenizer.vocab_size"]
        counted = self._starts_from_counts(size)
        negatives = size.negatives if size.negatives and 3 * expected_rows(size.negatives) < vocabulary else None
        divides = seq_len > SHORT_CONTEXT and seq_len % SHORT_CONTEXT == 0
        piece = SHORT_CONTEXT if divides and size.depth <= SHORT_CONTEXT_DEPTH else None
        shares_updates = counted and seconds >= HURRIED_SECONDS and plan.tokens <= self._text_tokens
        rank = SHARED_UPDATES_RANK if shares_updates else None
        cuts = {
            "pretrain.start_from_counts": (counted, "starts from counts of token pairs and passages"),
            "pretrain.shared_updates": (rank, "lets tokens with similar contexts share their updates"),
            "pretrain.sampled_softmax": (negatives, f"uses a sampled softmax with {negatives} negatives"),
            "pretrain.short_context": (piece, f"reads sequences of {piece} tokens in three steps of four"),
        }
        plan.values |= {key: value for key, (value, _) in cuts.items()}
        sampled = size.small and self.given.get("pretrain.sampled_softmax", negatives)
        plan.values["sft.sampled_softmax"] = SFT_NEGATIVES if sampled and vocabulary > 4 * SFT_NEGATIVES else None
        plan.values["pretrain.decay_fraction"] = 1.0 if size.small else 0.7
        if taken := [words for key, (value, words) in cuts.items() if value and key not in self.given]:
            plan.reasons.append(f"Speed-ups: it {'; '.join(taken)}.")
        if counted:
            tokens = min(_between(COUNTED_TOKENS, seconds), self.machine.memory_bytes / MEMORY_PER_COUNTED_TOKEN)
            plan.values["pretrain.counted_tokens"] = 2 ** round(math.log2(tokens))
            # The embedding keeps a low learning rate in SFT too. The head needs its usual one, since counting never met
            # the token that ends an answer.
            plan.values |= {"pretrain.table_betas": EMBEDDING_BETAS, "sft.embedding_lr": 0.01}

    def _add_evaluation(self, plan: Plan, size: Size, tokens: float, steps: float, seconds: float) -> None:
        count = round(_between(EVALUATIONS, seconds))
        # This is the cost of a scored token, in trained ones.
        cost = size.flops_per_token(plan.values["tokenizer.vocab_size"]) / 3 / size.flops_per_token()
        scored = int(np.clip(tokens * EVALUATION_SHARE / cost / (count + 1), *EVALUATION_TOKENS)) // 1024 * 1024
        # With a budget in time the steps are an estimate, and a validation just before the last one would be wasted.
        intervals = count - 0.5 if self.budget.time else count
        plan.add(
            {"pretrain.eval_every": math.ceil(steps / intervals), "pretrain.eval_tokens": scored},
            f"About {count} evaluations, small enough to take a percent or two of the time.",
        )


def _between(table: dict[Any, Any], key: float) -> float:
    return float(np.exp(np.interp(math.log(key), np.log(list(table)), np.log(list(table.values())))))
