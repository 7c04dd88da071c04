"""Reading the safetensors files of a model from elsewhere."""

from pathlib import Path

import torch
from torch import Tensor

from niels_gpt.runtime.bundle import read_weights
from niels_gpt.runtime.errors import UserError

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def map_weights(files: list[Path]) -> dict[str, Tensor]:
    """The tensors of all files. They are mapped, so their shapes can be checked before their values are read."""
    weights: dict[str, Tensor] = {}
    for file in files:
        if not file.is_file():
            raise UserError(
                f"{file} is missing. Only safetensors weights are read, never pickles such as pytorch_model.bin: "
                "download the model again, or convert it with Transformers' save_pretrained."
            )
        for name, tensor in read_weights(file).items():
            if name in weights:
                raise UserError(f"{file} holds {name}, as another shard does. Download the model again.")
            if tensor.dtype not in DTYPES:
                raise UserError(f"{file} holds {name} as {tensor.dtype}. Choose a model in F32, F16 or BF16.")
            weights[name] = tensor
    return weights


def drop_tied_copy(weights: dict[str, Tensor], kept: str, copy: str, origin: object) -> None:
    """A tied table may be stored under either name, or under both."""
    if (table := weights.pop(copy, None)) is None:
        return
    if kept in weights and not torch.equal(weights[kept], table):
        raise UserError(f"{origin}: config.json ties {kept} to {copy}, but they differ. Untie them there.")
    weights[kept] = table
