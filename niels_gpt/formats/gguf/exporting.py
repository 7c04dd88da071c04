"""A folder for llama.cpp and Ollama: `model.gguf`, a Modelfile and a README."""

from contextlib import closing
from pathlib import Path

import gguf

from niels_gpt.common.console import log
from niels_gpt.formats.architectures import architecture_of
from niels_gpt.formats.folder import check_replaceable, replacing, write_sums
from niels_gpt.formats.gguf.modelfile import modelfile
from niels_gpt.formats.gguf.tokenizer import add_tokenizer, convert_tokenizer
from niels_gpt.formats.gguf.weights import add_shape, add_weights, context_length, with_a_full_layer
from niels_gpt.formats.model_card import model_card
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.folder import Run
from niels_gpt.runs.scores import Scores

MODEL_FILE = "model.gguf"

_GUIDE = f"""\
# A niels-gpt model in GGUF

With llama.cpp, for a web page and an OpenAI-compatible API at http://127.0.0.1:8080:

    llama-server --model {MODEL_FILE} --temp 0

Decoding is greedy unless a request sets a temperature. `sha256sum -c SHA256SUMS` checks the files.
"""
_OLLAMA = "With Ollama:\n\n    ollama create my-model\n    ollama run my-model\n"


def export_gguf(saved: SavedModel, out: Path, dtype: str, scores: Scores | None = None, run: Run | None = None) -> None:
    check_replaceable(out, "a GGUF export", {MODEL_FILE})
    model = with_a_full_layer(saved.model)
    config, family = model.config, architecture_of(model.config)
    vocabulary = convert_tokenizer(saved.tokenizer, config.vocab_size)
    writer = gguf.GGUFWriter(None, family.gguf_name)
    writer.add_sampling_temp(0.0)  # as in a bundle. Older builds ignore it, which is why the guide says --temp 0
    add_shape(writer, config)
    add_tokenizer(writer, vocabulary, saved.tokenizer)
    remarks = add_weights(writer, model, dtype) + vocabulary.differences
    for_ollama = family.ollama_pre_tokenizer in (None, vocabulary.pre_tokenizer)
    if not for_ollama:
        remarks.append(
            f"This file is for llama.cpp and has no Modelfile. Ollama 0.24 reads every {family.title}-type model "
            f"with {family.title}'s own tokenizer, which this one does not have."
        )
    elif (chat := saved.tokenizer.chat_format).strip_content:
        remarks.append("Ollama keeps the whitespace around a message, which this model's chat format trims.")
    if for_ollama and chat.cuts_thoughts is not None:
        remarks.append("Ollama keeps the thoughts in earlier answers, which this model's chat format cuts.")
    if for_ollama and chat.tools:
        remarks.append(
            "Ollama writes tools' schemas and arguments without spaces, and each result as a turn of its own."
        )
    if for_ollama and config.family == "gemma3_text":
        remarks.append("In Ollama 0.24 the sliding window is one token longer.")
    if (context := context_length(config)) < config.max_seq_len:
        remarks.append(
            f"llama.cpp has no sliding window for {family.title}, so the context ends at {context:,} tokens."
        )
    differences = "## Differences from the original\n\n" + "".join(f"- {remark}\n" for remark in remarks)
    readme = [_GUIDE, *([_OLLAMA] if for_ollama else []), differences, model_card(saved, scores)]
    with replacing(out, run) as folder:
        with closing(writer):
            writer.write_header_to_file(folder / MODEL_FILE)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        if for_ollama:
            (folder / "Modelfile").write_bytes(modelfile(saved, vocabulary, MODEL_FILE).encode())
        (folder / "README.md").write_bytes("\n".join(readme).encode())
        write_sums(folder)
    for remark in remarks:
        log(f"Note: {remark}")
