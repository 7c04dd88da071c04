"""Writes a folder for llama.cpp and Ollama: `model.gguf`, a Modelfile and a README."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Storage
from torch import Tensor

from niels_gpt.common.console import log
from niels_gpt.formats.architectures import architecture_of, gguf_context_length
from niels_gpt.formats.gguf.ollama import modelfile, version_remarks
from niels_gpt.formats.gguf.tokenizer import add_tokenizer, convert_tokenizer
from niels_gpt.formats.model_card import has_learned_to_answer
from niels_gpt.formats.weights import tensor_map
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.model import GPT, rope_frequencies

MODEL_FILE = "model.gguf"
CONTINUATION_TEMPERATURE = 0.8  # with greedy decoding, a model that was only pretrained soon repeats itself

_GUIDE = """\
# A niels-gpt model in GGUF

With llama.cpp, for a web page and an OpenAI-compatible API at http://127.0.0.1:8080:

    llama-server --model {file} --temp {temperature:g}

With Ollama:

    ollama create my-model
    ollama run my-model

{behaviour}
`sha256sum -c SHA256SUMS` checks the files.
"""
_ANSWERS = "Decoding is greedy unless a request sets a temperature."
_CONTINUES = (
    "The model was only pretrained. It takes your last message as the beginning of a text, and samples the rest."
)

FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}


def write_gguf(saved: SavedModel, folder: Path, card: str, dtype: str) -> None:
    model = with_a_full_layer(saved.model)
    config, family = model.config, architecture_of(model.config)
    for_chats = has_learned_to_answer(saved)
    temperature = 0.0 if for_chats else CONTINUATION_TEMPERATURE
    vocabulary = convert_tokenizer(saved.tokenizer, config.vocab_size, for_chats)
    writer = gguf.GGUFWriter(None, family.gguf_name)
    writer.add_sampling_temp(temperature)  # older builds ignore it, which is why the guide gives --temp
    add_shape(writer, config)
    add_tokenizer(writer, vocabulary, saved.tokenizer)
    remarks = add_weights(writer, model, dtype) + vocabulary.differences + version_remarks(saved, vocabulary)
    if (context := gguf_context_length(config)) < config.max_seq_len:
        remarks.append(
            f"llama.cpp has no sliding window for {family.title}, so the context ends at {context:,} tokens."
        )
    differences = "## Differences from the original\n\n" + "".join(f"- {remark}\n" for remark in remarks)
    guide = _GUIDE.format(file=MODEL_FILE, temperature=temperature, behaviour=_ANSWERS if for_chats else _CONTINUES)
    with closing(writer):
        writer.write_header_to_file(folder / MODEL_FILE)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    (folder / "Modelfile").write_bytes(modelfile(saved, vocabulary, MODEL_FILE, temperature).encode())
    (folder / "README.md").write_bytes(f"{guide}\n{differences}\n{card}".encode())
    for remark in remarks:
        log(f"Note: {remark}")


def with_a_full_layer(model: GPT) -> GPT:
    """Give a Gemma whose layers all slide one full layer that adds nothing, since llama.cpp aborts without it."""
    config, weights = model.config, model.state_dict()
    if config.family != "gemma3_text" or len(config.sliding_layers or ()) < config.n_layers:
        return model
    weights |= {f"blocks.{config.n_layers}.{name}": x * 0 for name, x in model.blocks[0].state_dict().items()}
    return GPT.from_weights(replace(config, n_layers=config.n_layers + 1), weights, "The model", own=True)


def add_shape(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    if config.rope_scaling and (family := architecture_of(config)).gguf_name != "llama":
        raise UserError(
            f"llama.cpp cannot run a {family.title}-type model with Llama 3's rope_scaling. Use --format transformers."
        )
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(gguf_context_length(config))
    writer.add_block_count(config.n_layers)
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.n_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.family == "gemma3_text" and (sliding := config.sliding_layers):
        period = 1 + next(layer for layer in range(config.n_layers + 1) if layer not in sliding)
        if sliding != [layer for layer in range(config.n_layers) if (layer + 1) % period]:
            raise UserError("llama.cpp needs a Gemma's full layers at even distances. Use --format transformers.")
        writer.add_sliding_window(config.sliding_window or 0)
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(config.sliding_theta or config.rope_theta)


def add_weights(writer: gguf.GGUFWriter, model: GPT, dtype: str) -> list[str]:
    """Add the tensors, and return a remark for each reason that kept matrices in a wider type than `dtype`."""
    writer.add_file_type(FILE_TYPES[dtype])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    widened, head = Counter[str](), "token_embd.weight" if model.config.tie_embeddings else "output.weight"
    for name, tensor in _tensors(model).items():
        storage, reason = _storage(tensor, dtype, name == head)
        widened[reason] += 1
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), storage), raw_dtype=storage)
    return [f"Matrices with {reason} ({count} of them)." for reason, count in widened.items() if reason]


def round_weights(model: GPT, dtype: str) -> None:
    """Round the weights in place to the values that a GGUF file of `dtype` holds."""
    for name, weight in model.state_dict().items():
        storage, _ = _storage(weight, dtype, is_head=name == "lm_head.weight")
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), storage), storage)))


def _storage(tensor: Tensor, dtype: str, is_head: bool) -> tuple[Storage, str]:
    """Return the type that the tensor is stored in, and the reason if it does not fit the usual one."""
    storage = Storage[dtype.upper()] if tensor.ndim > 1 else Storage.F32
    if is_head and storage == Storage.Q4_0:
        storage = Storage.Q8_0  # its errors go straight into the logits. llama-quantize spares it too
    block, _ = gguf.GGML_QUANT_SIZES[storage]
    if storage not in (Storage.F32, Storage.BF16) and tensor.abs().max() > torch.finfo(torch.float16).max:
        return Storage.F32, "values too large for F16 are stored as F32"  # a block's scale is an F16 too
    if tensor.size(-1) % block:
        return Storage.F16, f"rows that do not divide by {block} are stored as F16"
    return storage, ""


def _tensors(model: GPT) -> dict[str, Tensor]:
    config, family = model.config, architecture_of(model.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.gguf_name.upper()], config.n_layers)
    # Multipliers stay folded in, which makes a Granite a Llama. llama.cpp wants Gemma's norms as we hold them, too.
    tensors, weights, as_llama = {}, model.state_dict(), family.gguf_name == "llama"
    for name, (part,) in tensor_map(replace(config, family=None) if as_llama else config).items():
        tensor, (layer, _, kind) = weights[part.ours][part.rows], name.rpartition(".")
        if as_llama and layer.endswith(("q_proj", "k_proj")):  # there RoPE rotates neighbours, and here a head's halves
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        tensors[f"{names[layer]}.{kind}"] = tensor
    if config.rope_scaling:
        divisors = rope_frequencies(replace(config, rope_scaling=None)) / rope_frequencies(config)
        tensors[f"{gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.ROPE_FREQS]}.weight"] = divisors
    return tensors
