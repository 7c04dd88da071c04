"""Training a model with layers of the user's own: finding them, checking them, and their losses and FLOPs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

from niels_gpt.runs.probe import SHORT, evaluating, fixed_ids, is_close
from niels_gpt.runtime.decoder import ragged_step
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.kv_cache import KVCache
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.model_code import ModelCode
from niels_gpt.training.amp import PrecisionConfig

STOCK_TORCH_LAYERS = (nn.Linear, nn.Embedding, nn.Dropout, nn.Identity, nn.ModuleList, nn.ModuleDict)
CHECKED_CAPACITY = 4096  # The KV cache that checks a user's attention holds at most this many tokens.
MATRIX_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm)


def own_layers(model: nn.Module) -> list[nn.Module]:
    """The layers of a kind that no stock model has, from `--model-code`, a subclass or Transformers."""
    return [layer for layer in model.modules() if not _is_stock(layer)]


def _is_stock(layer: nn.Module) -> bool:
    kind = parametrize.type_before_parametrizations(layer)
    is_ours = kind.__module__.startswith("niels_gpt.")
    is_known = is_ours or kind in STOCK_TORCH_LAYERS or kind is parametrize.ParametrizationList
    return is_known and getattr(layer, "bias", None) is None


def is_changed(model: GPT) -> bool:
    return bool(model.config.model_code or own_layers(model))


def has_stock_attention(model: GPT) -> bool:
    """Any other attention expects a plain mask."""
    return all(_is_stock(block) and _is_stock(block.attn) for block in model.blocks)  # type: ignore[arg-type]


def take_extra_losses(layers: list[nn.Module]) -> list[Tensor]:
    """Return and clear what the layers have left in their attribute `extra_loss`."""
    losses = (vars(layer).pop("extra_loss", None) for layer in layers)
    return [loss for loss in losses if loss is not None]


def check_changed_model(model: GPT, code: ModelCode) -> None:
    """Refuse a model, which is on the CPU, if training, decoding or loading would not compute its `forward`."""
    if type(model.lm_head) is not nn.Linear or model.lm_head.bias is not None:
        raise UserError("--model-code must leave lm_head a Linear without a bias, since the losses read its weight.")
    length = min(SHORT, model.config.max_seq_len) // 2
    ids = fixed_ids(model.config, 2 * length)
    with evaluating(model), _without_zero_weights(model):
        first, second = model(ids[:, :length]), model(ids[:, length:])
        if not is_close(F.linear(model.hidden_states(ids[:, :length]), model.lm_head.weight), first):
            problem = "change the logits after norm_f, since the losses read lm_head's weight"
        elif not is_close(_packed(model, ids), torch.cat((first, second), dim=1)):
            problem = "mix positions except through attention with the given rope and mask, since rows are packed"
        elif not is_close(_decoded(model, ids[:, :length]), first[:, -1]):
            problem = "ignore the KV cache or its mask, or treat a token differently when it is decoded alone"
        elif not is_close(GPT.from_weights(model.config, model.state_dict(), code.path, code=code)(ids), model(ids)):
            problem = "hold random or learned values outside the state dict, such as in a buffer that is not persistent"
        else:
            return
    raise UserError(f"The layers of --model-code must not {problem}. docs/python.md gives their signatures.")


def _packed(model: GPT, ids: Tensor) -> Tensor:
    """The logits of a row that holds two sequences of equal length."""
    positions = torch.arange(ids.size(1) // 2).repeat(1, 2)
    return model.lm_head(model.hidden_states(ids, positions))


def _decoded(model: GPT, ids: Tensor) -> Tensor:
    """The logits after the last id, which is decoded with the others in a cache that has room to spare."""
    last = ids.size(1) - 1
    cache = KVCache(model.config, min(CHECKED_CAPACITY, model.config.max_seq_len), ids.device, torch.float32)
    if last:
        model.hidden_states(ids[:, :last], cache=cache)
    return ragged_step(model, cache, torch.tensor([[ids[0, last], last]]))


@contextmanager
def _without_zero_weights(model: GPT) -> Iterator[None]:
    """A new block's output projections are zero, which would hide whatever comes before them."""
    zeros = [weight for weight in model.parameters() if not weight.any()]
    for weight in zeros:
        weight.normal_(std=model.config.d_model**-0.5)
    try:
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def counted_block_flops(model: GPT, precision: PrecisionConfig) -> int:
    """The FLOPs of a token's matrix products in the blocks' forward pass, as counted while they run."""
    ids = fixed_ids(model.config, SHORT).to(model.device)
    counter = FlopCounterMode(display=False)
    with evaluating(model), precision.autocast(), torch.enable_grad(), counter:  # the counter hooks gradients
        model.hidden_states(ids)
    counts = counter.get_flop_counts().get("Global", {})
    return sum(counts.get(product, 0) for product in MATRIX_PRODUCTS) // SHORT
