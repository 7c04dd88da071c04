"""What a started stage allows: which settings may change, and whether anything is left to do."""

import math
from pathlib import Path
from typing import Any

from niels_gpt.runtime.errors import UserError
from niels_gpt.settings import Settings, StageName
from niels_gpt.settings_files import Values

BUDGETS = ("steps", "time", "epochs")
# These decide what the weights, the optimizer's state or the stored best loss mean.
FIXED_IN_A_STAGE = (
    *("sources", "val_sources", "val_fraction", "max_repeats", "seq_len", "batch_size"),
    *("optimizer", "lora_rank", "eval_tokens"),
)


def refuse_changes(stage: StageName, earlier: Values, settings: Settings) -> None:
    old, new = (_flattened(_fixed(stage, values)) for values in (earlier, settings.model_dump()))
    differences = [
        f"  {key}: {old.get(key)} -> {new.get(key)}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and not _merely_moved(key, old, new) and _worth_naming(key, old, new)
    ]
    if differences:
        restart = "--restart" if stage == "pretrain" else "--stage sft --restart"
        raise UserError(
            f"The {stage} stage began with other settings:\n" + "\n".join(differences) + "\n"
            f"Leave them as they were to resume, use another --run-dir, or start anew with {restart}."
        )


def has_finished(stage: StageName, checkpoint: dict[str, Any], settings: Settings) -> bool:
    """Whether the stage ran to its end, and its budget has not grown since."""
    if (summary := checkpoint["tally"]["summary"]) is None:
        return False
    old, new = checkpoint["settings"][stage], settings.stage(stage)
    if all(old[budget] == getattr(new, budget) for budget in BUDGETS):
        return True
    spent = {"steps": summary["steps"], "time": summary["seconds"], "epochs": summary["epochs"]}
    return any(spent[budget] >= (getattr(new, budget) or math.inf) for budget in BUDGETS)


def _fixed(stage: StageName, values: Values) -> Values:
    shared = ["seed", "init", *(["model", "tokenizer"] if stage == "pretrain" and not values["init"] else [])]
    return {key: values[key] for key in shared} | {stage: {key: values[stage][key] for key in FIXED_IN_A_STAGE}}


def _flattened(values: Values, prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
            if prefix.endswith("sources."):
                flat[prefix + key] = "present"
        elif key != "credit":
            flat[prefix + key] = value
    return flat


def _merely_moved(key: str, old: Values, new: Values) -> bool:
    """A path that is gone may be given anew. Whether the content is the same is checked when it is read."""
    return key.endswith(".path") and key in new and not all(Path(path).exists() for path in old.get(key, ()))


def _worth_naming(key: str, old: Values, new: Values) -> bool:
    """A source that was added or removed is one difference, not one for each of its options."""
    parent = key.rpartition(".")[0]
    return (parent in old) == (parent in new)
