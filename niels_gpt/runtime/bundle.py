"""Opening a bundle. Its files are verified and read as data; none is executed."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor

from .chat_format import NATIVE_FORMAT, ChatFormat
from .checksums import read_sums, verify
from .config import ModelConfig
from .errors import UserError, read_json_object
from .model import GPT
from .tokenizer import count_pieces, load_tokenizer

WEIGHTS_FILE = "model.safetensors"


def load_bundle(path: str | Path) -> tuple[GPT, Tokenizer]:
    """The model, on the CPU and in eval mode, and its tokenizer. A damaged bundle raises ValueError."""
    config, tokenizer = load_config_and_tokenizer(Path(path))
    return load_model(Path(path), config), tokenizer


def load_config_and_tokenizer(folder: Path) -> tuple[ModelConfig, Tokenizer]:
    sums = read_sums(folder)
    # The version comes first, because a newer bundle may have other files.
    verify(folder, sums, ["config.json"])
    config = ModelConfig.from_dict(read_json_object(folder / "config.json"), folder / "config.json")
    code = sorted({"inference.py", *(name for name in sums if name.endswith(".py"))})
    verify(folder, sums, [*code, "tokenizer.json", "special_tokens_map.json"])

    special = folder / "special_tokens_map.json"
    stored = read_json_object(special).get("chat_format", NATIVE_FORMAT.to_dict())
    chat_format = ChatFormat.from_dict(stored, config.vocab_size, special)
    definition = (folder / "tokenizer.json").read_text("utf-8-sig", errors="replace")
    tokenizer = load_tokenizer(definition, chat_format, folder / "tokenizer.json")
    if count_pieces(tokenizer) > config.vocab_size:
        raise UserError(f"{folder / 'tokenizer.json'} has more pieces than the model's {config.vocab_size}")
    return config, tokenizer


def load_model(folder: Path, config: ModelConfig) -> GPT:
    verify(folder, read_sums(folder), [WEIGHTS_FILE])
    return GPT.from_weights(config, read_weights(folder / WEIGHTS_FILE), folder / WEIGHTS_FILE)


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}") from None
