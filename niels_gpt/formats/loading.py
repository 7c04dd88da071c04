"""Opening a model by whatever names it."""

from pathlib import Path

from niels_gpt.checkpoint import SavedModel, read_checkpoint, saved_model
from niels_gpt.console import say
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.run import Run
from niels_gpt.runtime.bundle import load_bundle
from niels_gpt.runtime.errors import UserError
from niels_gpt.runtime.tokenizer import chat_format_of


def open_model(name: str) -> SavedModel:
    """`name` is a run directory, a checkpoint or a bundle."""
    path = Path(name).expanduser()
    if Run(path).exists():
        path = Run(path).final_checkpoint()
        say(f"Using {path}")
    if path.is_file():
        return saved_model(read_checkpoint(path), path)
    if (path / "inference.py").is_file():
        model, tokenizer = load_bundle(path)
        definition = (path / "tokenizer.json").read_bytes().decode("utf-8-sig")
        base = {"name": "a niels-gpt bundle", "licence": None}
        return SavedModel(model, TextTokenizer(definition, chat_format_of(tokenizer)), base)
    raise UserError(f"{name} is not a run directory, a checkpoint or a bundle")
