"""Loading a bundle, and its `SHA256SUMS`. The files are verified and read as data. No other folder's code is run.

torch takes seconds to import, so that happens late: after the quick checks, and while the weights are being read.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError
from tokenizers import Tokenizer

from .chat_format import NATIVE_FORMAT, ChatFormat
from .config import ModelConfig
from .errors import UserError, parse_json, read_bytes, read_json_object
from .model_code import BUNDLED_FILE, ModelCode
from .tokenizer import load_tokenizer, vocab_size_of

if TYPE_CHECKING:
    from torch import Tensor

    from .model import GPT

WEIGHTS_FILE = "model.safetensors"
SUMS_FILE = "SHA256SUMS"
PROVENANCE_KEY = "niels_gpt_provenance"  # the only key in the weights' metadata: several would come in random order
_SUMS_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *](?:\./)?([^\x00]+)")


def load_bundle(path: str | Path, quantize: str | None = None, code: ModelCode | None = None) -> tuple[GPT, Tokenizer]:
    """Return the model, on the CPU and in eval mode, and its tokenizer. A damaged bundle raises ValueError."""
    config, tokenizer = load_config_and_tokenizer(Path(path))
    return load_model(Path(path), config, quantize, code), tokenizer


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
    if vocab_size_of(tokenizer) > config.vocab_size:
        raise UserError(f"{folder / 'tokenizer.json'} has more tokens than the model's {config.vocab_size}")
    return config, tokenizer


def load_model(folder: Path, config: ModelConfig, quantize: str | None = None, code: ModelCode | None = None) -> GPT:
    path = folder / WEIGHTS_FILE
    code = (code or _own_code(folder)) if config.model_code else None
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(_read_verified, path)
        import torch

        from .model import GPT
        from .quantization import quantize_model

        header, data = reading.result()
    mapped = read_weights(path)  # the library checks the header, and gives types and shapes
    weights, entries = {}, json.loads(header.tobytes())
    for name, like in mapped.items():
        raw = data[slice(*entries[name]["data_offsets"])]
        weights[name] = torch.frombuffer(raw, dtype=like.dtype).view_as(like) if len(raw) else like
    model = GPT.from_weights(config, weights, path, own=True, code=code)
    provenance = parse_json((entries.get("__metadata__") or {}).get(PROVENANCE_KEY, "{}").encode(), str(path))
    model.task = provenance.get("task", {}) if isinstance(provenance, dict) else {}
    return quantize_model(model, quantize)


def _own_code(folder: Path) -> ModelCode:
    """Return the bundle's model code, if this very file belongs to that bundle."""
    if (folder / "src").resolve() != Path(__file__).parent.resolve():
        raise UserError(
            f"{folder} has model code of its own, which is never run unasked. If you trust it, use that folder's "
            f"inference.py, or give niels-gpt --model-code {folder / BUNDLED_FILE}"
        )
    verify(folder, read_sums(folder), [BUNDLED_FILE])
    return ModelCode.read(folder / BUNDLED_FILE)


def _read_verified(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a safetensors file's header, and its data in aligned memory. Reading and hashing release the GIL."""
    sums = read_sums(path.parent)
    if path.is_file() and _lies_inside(path, path.parent):
        with path.open("rb") as file:
            size, start = path.stat().st_size, 8 + int.from_bytes(file.read(8), "little")
            memory = np.empty(size + 64, np.uint8)
            contents = memory[-(memory.ctypes.data + start) % 64 :][:size]
            file.seek(0)
            file.readinto(contents.data)
        if hashlib.sha256(contents.data).hexdigest() == sums.get(path.name):
            return contents[8:start], contents[start:]
    verify(path.parent, sums, [path.name])  # says what is wrong
    raise UserError(f"{path} changed while it was being read. Try again.")


def read_weights(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}") from None


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def format_sums(folder: Path, files: Iterable[Path]) -> str:
    names = sorted(file.relative_to(folder).as_posix() for file in files)
    return "".join(f"{sha256_file(folder / name)}  {name}\n" for name in names)


def read_sums(folder: Path) -> dict[str, str]:
    """Return the hash of each file that the folder's `SHA256SUMS` lists, by its relative name."""
    path = folder / SUMS_FILE
    if not path.is_file():
        raise UserError(f"{path} is missing, so {folder} is not a whole bundle. Copy or export it again.")
    sums = {}
    for number, line in enumerate(read_bytes(path).decode("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip():
            continue
        if not (match := _SUMS_LINE.fullmatch(line)):
            raise UserError(f"{path}, line {number}, is not a checksum and a name. Copy or export the bundle again.")
        if Path(match[2]).anchor or ".." in Path(match[2]).parts:
            raise UserError(f"{path}, line {number}, points outside its folder")
        sums[match[2]] = match[1].lower()
    return sums


def verify(folder: Path, sums: dict[str, str], names: Iterable[str]) -> None:
    for name in names:
        path = folder / name
        if name not in sums:
            problem = f"is not listed in {SUMS_FILE}"
        elif not os.path.isfile(path):  # noqa: PTH113 - Path's raises on a name that is too long
            problem = "is missing"
        elif not _lies_inside(path, folder):
            raise UserError(f"{path} is a link that points outside its folder. Put the file itself there.")
        elif sha256_file(path) != sums[name]:
            problem = f"does not match its checksum in {SUMS_FILE}"
        else:
            continue
        raise UserError(f"{path} {problem}. Copy or export the bundle again.")


def _lies_inside(path: Path, folder: Path) -> bool:
    """Tell whether `path` resolves to a place in `folder`, or among the blobs that a Hugging Face cache links to."""
    folder = folder.resolve()
    homes = [folder]
    if folder.match("models--*/snapshots/*"):
        homes += [folder.parents[1] / "blobs", folder.parents[2] / "blobs"]
    return any(path.resolve().is_relative_to(home) for home in homes)
