"""A folder for llama.cpp and Ollama: `model.gguf`, a Modelfile and a README."""

from contextlib import closing
from pathlib import Path

import gguf

from niels_gpt.common.console import log
from niels_gpt.formats.architectures import architecture_of
from niels_gpt.formats.folder import check_replaceable, replacing, write_sums
from niels_gpt.formats.gguf.modelfile import modelfile, version_remarks
from niels_gpt.formats.gguf.tokenizer import add_tokenizer, convert_tokenizer
from niels_gpt.formats.gguf.weights import add_shape, add_weights, context_length, with_a_full_layer
from niels_gpt.formats.model_card import has_learned_to_answer, model_card
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runs.folder import Run
from niels_gpt.runs.scores import Scores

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


def export_gguf(saved: SavedModel, out: Path, dtype: str, scores: Scores | None = None, run: Run | None = None) -> None:
    check_replaceable(out, "a GGUF export", {MODEL_FILE})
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
    if (context := context_length(config)) < config.max_seq_len:
        remarks.append(
            f"llama.cpp has no sliding window for {family.title}, so the context ends at {context:,} tokens."
        )
    differences = "## Differences from the original\n\n" + "".join(f"- {remark}\n" for remark in remarks)
    guide = _GUIDE.format(file=MODEL_FILE, temperature=temperature, behaviour=_ANSWERS if for_chats else _CONTINUES)
    readme = [guide, differences, model_card(saved, scores)]
    with replacing(out, run) as folder:
        with closing(writer):
            writer.write_header_to_file(folder / MODEL_FILE)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        (folder / "Modelfile").write_bytes(modelfile(saved, vocabulary, MODEL_FILE, temperature).encode())
        (folder / "README.md").write_bytes("\n".join(readme).encode())
        write_sums(folder)
    for remark in remarks:
        log(f"Note: {remark}")
