"""Any causal language model of Transformers, with the few methods of `GPT` that training and evaluation call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from niels_gpt.other_families.decoder import TransformersDecoder
from niels_gpt.other_families.network import empty_network, library, their_config
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT

# A sequence joins a batch of longer ones if its padding costs less than another pass over the weights would.
CPU_PADDING_TOKENS, GPU_PADDING_TOKENS = 48, 1024


class TransformersModel(GPT):
    """Convolutions and recurrent layers would leak across a packed row, so here each sequence gets a row of its own."""

    decoder_class = TransformersDecoder

    def __init__(self, config: ModelConfig, network: Any) -> None:
        nn.Module.__init__(self)  # it has none of our layers
        self.config, self.network = config, network
        self.activation_checkpointing, self.explicit_mask, self.residual_dtype = False, False, None
        text = network.config.get_text_config()
        self.soft_cap = getattr(text, "final_logit_softcapping", None)
        self.logit_scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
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

    @property
    def has_plain_logits(self) -> bool:
        return not self.soft_cap and self.logit_scale == 1 and getattr(self.lm_head, "bias", None) is None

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
