"""Models of the families that `runtime/model.py` does not compute. Transformers computes them, behind `GPT`'s methods.

No code and no pickle that a model's folder brings is ever run.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.decoder import Answer, Decoder
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.precision import choose_profile, use_profile

INSTALL = "pip install 'niels-gpt[transformers]'"
# With these, or with a private key, a config would choose code to download and run, or other files to read.
UNSAFE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "transformers_weights", "custom_pipelines")
# A sequence joins a batch of longer ones if its padding costs less than another pass over the weights would.
CPU_PADDING_TOKENS, GPU_PADDING_TOKENS = 48, 1024


class TransformersModel(GPT):
    """Any causal language model of Transformers, with the few methods of `GPT` that training and evaluation call.

    Convolutions and recurrent layers would leak across a packed row, so here each sequence gets a row of its own.
    """

    def __init__(self, config: ModelConfig, network: Any) -> None:
        nn.Module.__init__(self)  # it has none of our layers
        self.config, self.network, self.decoder_class = config, network, TransformersDecoder
        self.activation_checkpointing, self.explicit_mask, self.residual_dtype = False, False, None
        text = network.config.get_text_config()
        self.soft_cap = getattr(text, "final_logit_softcapping", None)
        self.logit_scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
        has_bias = getattr(self.lm_head, "bias", None) is not None
        self.has_plain_logits = not (self.soft_cap or has_bias) and self.logit_scale == 1
        for layer in network.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = config.dropout

    @property
    def lm_head(self) -> Any:  # type: ignore[override]
        return self.network.get_output_embeddings()

    @property
    def tok_emb(self) -> Any:
        return None if self.config.tie_embeddings else self.network.get_input_embeddings()

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        """The list of layers that holds the most weights."""
        lists = (layer for layer in self.network.modules() if isinstance(layer, nn.ModuleList))
        return max(lists, key=lambda layers: sum(map(torch.numel, layers.parameters())))

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.dtype

    def finish_logits(self, logits: Tensor) -> Tensor:
        if (bias := getattr(self.lm_head, "bias", None)) is not None:
            logits = logits + bias
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return (logits.float() / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else logits

    def forward(self, ids: Tensor, cache: None = None) -> Tensor:  # type: ignore[override]
        """Padding needs no mask, since it only ever follows a sequence."""
        return self.network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    def hidden_states(
        self, ids: Tensor, positions: Tensor | None = None, cache: Any = None, mask: Any = None
    ) -> Tensor:
        wanted = self.activation_checkpointing and self.network.supports_gradient_checkpointing
        if wanted and not self.network.is_gradient_checkpointing:
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
        if positions is None and mask is None:
            return self._head_inputs(ids)
        outputs, start = [], 0
        sources = torch.zeros(ids.numel(), dtype=torch.long, device=ids.device)  # of each position, among the outputs
        for batch in _batches(_sequences(positions, mask), CPU_PADDING_TOKENS if ids.is_cpu else GPU_PADDING_TOKENS):
            outputs.append(self._head_inputs(ids.flatten()[pad_sequence(batch, batch_first=True)]).flatten(0, 1))
            for columns in batch:
                sources[columns] = torch.arange(start, start + len(columns), device=ids.device)
                start += len(batch[0])
        return torch.cat(outputs).index_select(0, sources).unflatten(0, ids.shape)

    def _head_inputs(self, ids: Tensor) -> Tensor:
        """Run the model, but take what its head gets and give that no positions to work on."""
        taken = []

        def take(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]

        with self.lm_head.register_forward_pre_hook(take, prepend=True):
            self(ids)
        return taken[0]

    def add_adapters(self, rank: int, trained_ids: list[int]) -> Any:
        """Add PEFT's LoRA in place, and let the embedding rows of `trained_ids` learn. Return PEFT's wrapper."""
        peft, layers = library("peft"), (self.network.get_input_embeddings(), self.tok_emb and self.lm_head)
        rows = {name: trained_ids for name, layer in self.network.named_modules() if trained_ids and layer in layers}
        config = peft.LoraConfig(
            r=rank,
            lora_alpha=rank,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
            trainable_token_indices=rows or None,
            fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in self.network.modules()),  # as in GPT-2
        )
        return peft.get_peft_model(self.network, config)

    @classmethod
    def from_checkpoint(
        cls, config: ModelConfig, weights: Mapping[str, Tensor], trained_ids: list[int], origin: object
    ) -> tuple["TransformersModel", Any]:
        """Return the model in eval mode, and PEFT's wrapper around it if the weights have adapters."""
        model = cls(config, empty_network(their_config(config.transformers or "")))
        ranks = [len(weight) for name, weight in weights.items() if ".lora_A." in name]
        with torch.random.fork_rng([]):
            adapted = model.add_adapters(ranks[0], trained_ids) if ranks else None
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            cure = "Use the versions of Transformers and PEFT that trained it."
            raise UserError(f"{origin} does not fit its model ({error!s:.300}). {cure}") from None
        return model.eval(), adapted


def _sequences(positions: Any, mask: Any) -> list[Tensor]:
    """Return the places of each sequence's tokens in the flattened rows. A shared prefix is in several of them."""
    if callable(mask):
        return list(mask.key_columns.split(mask.keys))
    if mask is not None:  # a sequence ends in a token that no other sees
        sees = mask[:, 0]
        return [sees[row, end].nonzero()[:, 0] + row * sees.size(1) for row, end in (sees.sum(1) == 1).nonzero()]
    starts = (positions.flatten() == 0).nonzero()[1:, 0]
    return list(torch.arange(positions.numel(), device=positions.device).tensor_split(starts.tolist()))


def _batches(sequences: list[Tensor], most_padding: int) -> list[list[Tensor]]:
    """Group sequences of similar length. The first of each group is its longest."""
    batches: list[list[Tensor]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        if not batches or len(batches[-1][0]) - len(sequence) > most_padding:
            batches.append([])
        batches[-1].append(sequence)
    return batches


def library(name: str, reason: object = "This model is of a family that niels-gpt does not compute itself.") -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UserError(f"{reason} To run it through Transformers: {INSTALL}") from None


def their_config(definition: str) -> Any:
    """Return Transformers' config for the text of a `config.json`."""
    values = json.loads(definition, object_hook=_without_unsafe_keys)
    if values.get("quantization_config"):
        raise UserError("The model has quantized weights (quantization_config). Choose one in F32, F16 or BF16.")
    transformers = library("transformers")
    if values.get("model_type") not in list(transformers.CONFIG_MAPPING):
        raise UserError(
            f"Transformers {transformers.__version__} has no model_type {values.get('model_type')!r:.100}, and a "
            "model's own code is never run. Upgrade Transformers, or choose another model."
        )
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(values))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_unsafe_keys(values: dict[str, Any]) -> dict[str, Any]:
    unsafe = [key for key in values if key in UNSAFE_KEYS or (key.startswith("_") and key != "__float__")]
    return {key: value for key, value in values.items() if key not in unsafe}


def empty_network(config: Any) -> Any:
    """Return a causal language model in FP32 whose weights have yet to be loaded."""
    with library("transformers.initialization").no_init_weights(), torch.random.fork_rng([]):
        network = library("transformers").AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, dtype=torch.float32
        )
    network.tie_weights()
    return network


def our_config(network: Any) -> ModelConfig:
    """Return a config that holds Transformers' one. Its shape is that of a similar Llama, for estimates of time."""
    text, (rows, width) = network.config.get_text_config(), network.get_output_embeddings().weight.shape

    def size(key: str, default: int) -> int:
        return value if type(value := getattr(text, key, None)) is int and value > 0 else default

    heads = size("num_attention_heads", 1)
    values = json.loads(network.config.to_json_string(use_diff=False), object_hook=_without_unsafe_keys)
    return ModelConfig(
        vocab_size=rows,
        n_layers=size("num_hidden_layers", 1),
        d_model=width,
        n_heads=heads,
        n_kv_heads=heads,
        head_dim=max(2, width // heads // 2 * 2),
        d_ff=size("intermediate_size", 8 * width // 3),
        max_seq_len=size("max_position_embeddings", 2048),
        tie_embeddings=network.get_output_embeddings().weight is network.get_input_embeddings().weight,
        transformers=json.dumps(values, sort_keys=True),
    )


class TransformersDecoder(Decoder):
    """Decodes with Transformers' `generate`, which knows each family's cache. Each `Answer` still chooses its tokens.

    Only prompts of equal length share a batch, since padding would enter the state of a recurrent layer.
    """

    def __init__(self, model: Any, profile: str | None) -> None:
        self.config, self.device, self.network = model.config, model.device, model.network
        self.original, self.profile = model, choose_profile(profile, self.device)

    def run(self, answers: Sequence[Answer]) -> Iterator[None]:
        """Fill in `answers`, pausing after each batch."""
        by_length = defaultdict(list)
        for answer in answers:
            by_length[len(answer.request.prompt)].append(answer)
        for alike in by_length.values():
            for start in range(0, len(alike), self.max_rows):
                with torch.no_grad(), use_profile(self.profile, self.device), np.errstate(all="ignore"):
                    self._generate(alike[start : start + self.max_rows])
                yield

    def stream(self, answer: Answer) -> Iterator[None]:
        """`generate` cannot pause, so it runs in a thread."""
        scout = _Scout(answer)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(lambda: list(self.run([scout])))
            running.add_done_callback(lambda _: scout.logits.put(None))
            try:
                while not answer.done and (logits := scout.logits.get()) is not None:
                    with np.errstate(all="ignore"):
                        answer.add(logits)
                    yield
            finally:
                scout.cancelled = True
            running.result()

    def _generate(self, answers: list[Answer]) -> None:
        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            """Leave `generate` only the token that each answer has chosen. A schema may have put an answer ahead."""
            forced, at = torch.full_like(logits, -torch.inf), ids.size(1) - prompts.size(1)
            for row, (answer, its_logits) in enumerate(zip(answers, logits.float().cpu().numpy(), strict=True)):
                if at == len(answer.ids) and not answer.done:
                    answer.add(its_logits)
                forced[row, answer.ids[-1 if answer.done else at]] = 0
            return forced

        def are_done(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([answer.done for answer in answers], device=ids.device)

        transformers = library("transformers")
        self.network.generation_config = transformers.GenerationConfig()  # without the model's own penalties and stops
        prompts = torch.tensor([answer.request.prompt for answer in answers], device=self.device)
        self.network.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=max(answer.request.cap for answer in answers),
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([are_done]),
            use_cache=True,
        )


class _Scout(Answer):
    """Goes ahead of an answer, draws the same tokens, and hands on the logits of each step."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer.request)
        self.generator, self.cancelled = copy.deepcopy(answer.generator), False
        self.logits: SimpleQueue[np.ndarray | None] = SimpleQueue()

    def add(self, logits: np.ndarray) -> None:
        self.logits.put(logits)
        super().add(logits)

    @property
    def done(self) -> bool:
        return super().done or (self.cancelled and bool(self.ids))
