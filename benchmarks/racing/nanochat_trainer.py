"""nanochat's model and optimizer, from the copy that is on the path: `python -m racing.nanochat_trainer FUNCTION JSON`.

Its own script reads its own data set with its own tokenizer, so the loop here stands in for it, on its schedules.
"""

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from racing.scoring import bits_per_byte
from racing.setting import Setting

PEAK_LRS = {"matrix_lr": 0.02, "embedding_lr": 0.3, "unembedding_lr": 0.008, "scalar_lr": 0.5}  # nanochat's defaults


def new_model(setting: Setting) -> Any:
    os.environ["NANOCHAT_DTYPE"] = {"fp32": "float32", "bf16": "bfloat16"}[setting.precision]  # It is read on import.
    from nanochat.gpt import GPT, GPTConfig

    shape = {"n_layer": setting.depth, "n_embd": setting.width, "n_head": setting.heads, "n_kv_head": setting.heads}
    # Without its GPU kernel, a sliding window only adds a mask, and its script advises full attention then.
    model = GPT(GPTConfig(setting.context, setting.vocabulary, **shape, window_pattern="L"))
    model.init_weights()
    return model


def schedule(setting: Setting, group: dict[str, Any], step: int, progress: float) -> None:
    """Warm up for 40 steps, and fall to 5% over the last 65%. Muon's momentum rises and falls, and its decay fades."""
    fallen = max(0.0, progress - 0.35) / 0.65
    group["lr"] = group["initial_lr"] * min((step + 1) / 40, 1 - 0.95 * fallen)
    if group["kind"] == "muon":
        group["momentum"] = min(0.85 + 0.12 * step / 400, 0.97 - 0.07 * fallen)
        group["weight_decay"] = setting.weight_decay * (1 + math.cos(math.pi * progress)) / 2


def train(setting: Setting, folder: Path, tokens: str, seconds: float, started: float | None = None) -> dict[str, Any]:
    """Train for `seconds` from `started`, or else from the end of the first step, and save the weights.

    The schedules follow the clock, so that they end on time at any speed.
    """
    begun = time.time()
    torch.manual_seed(setting.seed)
    if not setting.compile:  # Its optimizer always asks to be compiled.
        torch.compiler.set_stance("force_eager")
    model = new_model(setting)
    optimizer = model.setup_optimizer(
        **{name: lr * setting.lr / PEAK_LRS["matrix_lr"] for name, lr in PEAK_LRS.items()}
    )
    loss_of = torch.compile(model, dynamic=False)
    sequences: Any = torch.from_numpy(np.load(tokens)).unfold(0, setting.context + 1, setting.context)
    loader = DataLoader(sequences, setting.batch, shuffle=True, drop_last=True)
    step_ends: list[float] = []
    elapsed = 0.0
    while elapsed < seconds:
        for ids in loader:
            loss_of(ids[:, :-1].long(), ids[:, 1:].long()).backward()
            first = step_ends[0] if step_ends else time.time()
            progress = (time.time() - first) / ((started or first) + seconds - first)
            for group in optimizer.param_groups:
                schedule(setting, group, len(step_ends), min(progress, 1.0))
            optimizer.step()
            model.zero_grad()
            step_ends.append(time.time())
            elapsed = step_ends[-1] - (started or step_ends[0])
            if elapsed >= seconds:
                break
    torch.save(model.state_dict(), folder / "weights.pt")
    step_tokens = setting.batch * setting.context
    return {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "context": setting.context,
        "tokens": len(step_ends) * step_tokens,
        "tokens_per_second": (len(step_ends) - 1) * step_tokens / max(step_ends[-1] - step_ends[0], 1e-9),
        "seconds_to_first_step": step_ends[0] - (started or begun),
        "seconds": elapsed,
    }


def score(setting: Setting, folder: Path, documents: str) -> dict[str, Any]:
    model = new_model(setting).eval()
    model.load_state_dict(torch.load(folder / "weights.pt", weights_only=True))
    return {"bits_per_byte": bits_per_byte(model, json.loads(Path(documents).read_text()), setting.context)}


if __name__ == "__main__":
    job = json.loads(sys.argv[2])
    function: Any = {"train": train, "score": score}[sys.argv[1]]
    print(json.dumps(function(Setting(**job.pop("setting")), Path(job.pop("folder")), **job)))
