"""Writes and opens bundles, the folders that run without the trainer. Opening one never runs its code unasked."""

import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from niels_gpt.common.paths import BUNDLE_TEMPLATE, RUNTIME
from niels_gpt.common.storage import json_bytes
from niels_gpt.data.tokenizer import TextTokenizer
from niels_gpt.formats.hf.tokenizer import keeping_text_as_text, read_tokenizer_file
from niels_gpt.formats.model_folder import ModelFolder
from niels_gpt.formats.weights import map_weights
from niels_gpt.runs.checkpoint import SavedModel, probe_of
from niels_gpt.runs.probe import check_probe
from niels_gpt.runs.provenance import checked_provenance
from niels_gpt.runtime.bundle import PROVENANCE_KEY, SUMS_FILE, WEIGHTS_FILE, load_bundle, read_sums, verify
from niels_gpt.runtime.chat_format import CONTROL_NAMES, NATIVE_FORMAT
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, parse_json
from niels_gpt.runtime.generation import generate
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.model_code import BUNDLED_FILE, ModelCode
from niels_gpt.runtime.request import checked_cap
from niels_gpt.runtime.tokenizer import chat_format_of

PROBE_TEXT = "def f(x):\n    return  x[0] # café 你好 🙂 \u2581 [EOS] <|user|> <0x41>"
PROBE_CHAT = [{"role": "user", "content": "Hi"}]

# Runs in a fresh process, in the new bundle's folder.
_PROBE = """
import hashlib, json, sys, torch
sys.path.insert(0, "")
from inference import generate, load_bundle
text, chat, cap, threads = json.load(sys.stdin)
torch.set_num_threads(threads)
model, tokenizer = load_bundle(".")
answer = generate(model, tokenizer, chat, cap=cap, profile="fp32_math")
with torch.no_grad():
    logits = model(torch.tensor([answer["prompt_token_ids"]]))
ids = tokenizer.encode(text, add_special_tokens=False).ids
json.dump({"ids": ids, "answer": answer, "logits": hashlib.sha256(logits.numpy()).hexdigest()}, sys.stdout)
"""


def copied_files() -> dict[str, Path]:
    """Return the files that every bundle copies from this package, by their names in the bundle."""
    template = {file.name: file for file in BUNDLE_TEMPLATE.glob("[!.]*") if file.is_file()}
    return template | {f"src/{file.name}": file for file in RUNTIME.glob("*.py")}


def write_bundle(saved: SavedModel, folder: Path, card: str) -> None:
    (folder / "src").mkdir()
    for name, source in copied_files().items():
        shutil.copyfile(source, folder / name)
    if saved.code:
        (folder / BUNDLED_FILE).write_bytes(saved.code.source)
    with (folder / "README.md").open("ab") as readme:
        readme.write(f"\n{card}".encode())
    chat_format, name_of = saved.tokenizer.chat_format, saved.tokenizer.runtime.id_to_token
    special_tokens = {
        "bos_token": name_of(chat_format.document_start),
        "eos_token": name_of(chat_format.stop_id),
        "control_tokens": {name_of(token): token for token in chat_format.control_ids},
        "chat_format": chat_format.to_dict(),
    }
    (folder / "special_tokens_map.json").write_bytes(json_bytes(special_tokens))
    (folder / "config.json").write_bytes(json_bytes(saved.model.config.to_dict()))
    (folder / "tokenizer.json").write_bytes(saved.tokenizer.definition.encode())
    weights = saved.model.state_dict()
    if saved.code:  # safetensors refuses tensors that share memory
        weights = {name: x.clone(memory_format=torch.contiguous_format) for name, x in weights.items()}
    record = {**saved.provenance, **({"probe": saved.probe.model_dump()} if saved.probe else {})}
    save_file(weights, folder / WEIGHTS_FILE, {PROVENANCE_KEY: json.dumps(record)})


def check_in_fresh_process(saved: SavedModel, folder: Path) -> None:
    """Run the new bundle, and require the token ids, the logits and the answer of `saved`."""
    model, tokenizer = saved.model, saved.tokenizer
    prompt = tokenizer.chat_format.encode_prompt(PROBE_CHAT, tokenizer.encode)
    cap = max(1, min(8, checked_cap(model.config, None), model.config.max_seq_len - len(prompt)))
    with torch.no_grad():
        logits = model(torch.tensor([prompt]))
    expected = {
        "ids": tokenizer.encode(PROBE_TEXT),
        "answer": generate(model, tokenizer.runtime, PROBE_CHAT, cap, "fp32_math"),
        "logits": hashlib.sha256(logits.numpy()).hexdigest(),
    }
    request = json.dumps([PROBE_TEXT, PROBE_CHAT, cap, torch.get_num_threads()])
    command = [sys.executable, "-B", "-c", _PROBE]  # -B leaves no __pycache__
    probe = subprocess.run(command, cwd=folder, input=request, capture_output=True, text=True)
    if probe.returncode:
        cause = probe.stderr.strip().split("\n")[-1] or f"exit code {probe.returncode}"
        problem = f"does not run ({cause})"
    elif differing := [key for key, value in json.loads(probe.stdout).items() if value != expected[key]]:
        problem = f"differs from its checkpoint in its {' and '.join(differing)}"
    else:
        return
    cure = "Model code may import only torch and numpy" if saved.code else "Check the disk, or reinstall niels-gpt"
    raise UserError(f"The new bundle {problem}, so nothing was replaced. {cure}.")


def import_bundle(folder: ModelFolder, code: ModelCode | None) -> SavedModel:
    folder.fetch([SUMS_FILE, WEIGHTS_FILE, "inference.py", "src/*.py"])  # the checksums cover the code too
    model, tokenizer = load_bundle(folder.path, code=code)
    model.config = replace(model.config, max_new_tokens=None)  # it is the bundle's, and not the model's
    tokenizer_file, weights = folder.path / "tokenizer.json", folder.path / WEIGHTS_FILE
    definition = tokenizer_file.read_bytes().decode("utf-8-sig", errors="replace")
    text_tokenizer = TextTokenizer(definition, chat_format_of(tokenizer), origin=tokenizer_file)
    with safe_open(weights, "pt") as file:
        stored = (file.metadata() or {}).get(PROVENANCE_KEY)
    saved = SavedModel(model, text_tokenizer, folder.credit(), code=code if model.config.model_code else None)
    if stored is None:
        return saved
    record = parse_json(stored.encode(), str(weights))
    saved = replace(saved, **checked_provenance(record, weights), probe=probe_of(record)).checked(folder.path)
    check_probe(model, saved.probe, folder.path)  # its own copy of the runtime may differ from ours
    return saved


def import_petitgpt(folder: ModelFolder, values: dict[str, Any]) -> SavedModel:
    """Open a bundle of PetitGPT's, whose chat format is ours. Its checksums are verified if it has any."""
    path = folder.path
    config = ModelConfig.from_dict(values, path / "config.json")
    folder.fetch([SUMS_FILE, WEIGHTS_FILE])
    if (path / SUMS_FILE).exists():
        sums = read_sums(path)
        verify(path, sums, [name for name in ("config.json", "tokenizer.json", WEIGHTS_FILE) if name in sums])

    tokenizer = read_tokenizer_file(path / "tokenizer.json")
    if tuple(map(tokenizer.id_to_token, range(len(CONTROL_NAMES)))) != CONTROL_NAMES:
        raise UserError(f"{path / 'tokenizer.json'} must begin with {' '.join(CONTROL_NAMES)}, as PetitGPT's does")
    weights = map_weights(path, [WEIGHTS_FILE], ("lm_head.weight", "tok_emb.weight") if config.tie_embeddings else None)
    model = GPT.from_weights(config, weights, path / WEIGHTS_FILE)
    return SavedModel(model, keeping_text_as_text(tokenizer, NATIVE_FORMAT, path / "tokenizer.json"), folder.credit())
