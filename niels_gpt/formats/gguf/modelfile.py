"""The Modelfile from which Ollama makes a model, and what depends on Ollama's version."""

import re

from niels_gpt.formats.architectures import architecture_of
from niels_gpt.formats.gguf.go_template import chat_template, continuation_template
from niels_gpt.formats.gguf.tokenizer import Vocabulary
from niels_gpt.formats.gguf.weights import context_length
from niels_gpt.formats.model_card import has_learned_to_answer
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.request import checked_cap

MAX_CONTEXT = 8192  # Ollama allocates the whole context at once, and Llama 3's would take gigabytes
TESTED_VERSION = "0.24.0"
LLAMA_CPP_VERSION = "0.30.0"  # from here on, Ollama has no engine of its own, and can use the file's Jinja template


def modelfile(saved: SavedModel, vocabulary: Vocabulary, model_file: str, temperature: float) -> str:
    chat, config = saved.tokenizer.chat_format, saved.model.config
    context = min(context_length(config), MAX_CONTEXT)
    parameters: dict[str, object] = {"num_ctx": context, "temperature": f"{temperature:g}"}
    if has_learned_to_answer(saved):
        template = chat_template(chat, vocabulary)
        parameters["repeat_penalty"] = 1
    else:
        template = continuation_template(chat, vocabulary)
        parameters["num_predict"] = checked_cap(config, None)  # a document may never end
    # A parameter has no escapes. Without this one, Ollama still stops at the id that the GGUF file names.
    if not re.search(r'[^ -~]|["\\]', stop := vocabulary.pieces[vocabulary.stop_id]):
        parameters["stop"] = f'"{stop}"'
    lines = [f"FROM ./{model_file}"]
    if _needs_llama_cpp(saved, vocabulary):
        lines.append(f"REQUIRES {LLAMA_CPP_VERSION}")
    lines.append(f'TEMPLATE """\n{template}\n"""')
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def version_remarks(saved: SavedModel, vocabulary: Vocabulary) -> list[str]:
    """Say what the model needs a newer Ollama for than the tested one."""
    chat, config = saved.tokenizer.chat_format, saved.model.config
    reasons = []
    if _needs_llama_cpp(saved, vocabulary):
        title = architecture_of(config).title
        reasons.append(f"Older ones read it with {title}'s tokenizer in place of its own, and answer with nonsense.")
    if config.family == "gemma3_text":
        reasons.append("In older ones the sliding window is one token longer.")
    if chat.own_template and not chat.tools and has_learned_to_answer(saved):
        reasons.append("Older ones refuse a request with tools.")
    if not reasons:
        return []
    need = f"This model needs Ollama {LLAMA_CPP_VERSION} or newer. That is untried: the tests run {TESTED_VERSION}."
    return [" ".join([need, *reasons])]


def _needs_llama_cpp(saved: SavedModel, vocabulary: Vocabulary) -> bool:
    """Whether Ollama's former engine would take another tokenizer than the one in the file."""
    return architecture_of(saved.model.config).ollama_pre_tokenizer not in (None, vocabulary.pre_tokenizer)
