"""Chooses what a stage holds out when it goes on from an earlier one, whose training chats its model knows."""

from pathlib import Path

import numpy as np

from niels_gpt.common.console import log
from niels_gpt.config.files import RECORD_KEY
from niels_gpt.config.settings import Settings, validated
from niels_gpt.data.cache import INDEX, META_FILE
from niels_gpt.data.split import occurs_in
from niels_gpt.data.stage_data import StageData, parsed_record, split_sources
from niels_gpt.runtime.errors import read_json_object


def untrained_held_out(data: StageData, settings: Settings) -> dict[str, list[int]]:
    """Return the positions that each source should hold out instead, if the earlier stage trained on any of its own."""
    if not (data.held_out and (earlier := _earlier_split(settings))):
        return {}
    trained, validated_on = earlier
    indexes = {name: data.caches[source.folder].index for name, source in data.sources.items()}
    chats = np.concatenate(list(indexes.values()))
    held_out = np.concatenate([part.index for part in data.val.values()])
    # An earlier release grouped chats in another way, so the present groups of what it trained on count too.
    trained_groups = np.concatenate([trained["group"], chats["group"][occurs_in(chats, trained)]])
    if not np.isin(held_out["group"], trained_groups).any():
        return {}
    candidates = chats[occurs_in(chats, held_out, validated_on) & ~occurs_in(chats, trained)]
    apart = candidates[~np.isin(candidates["group"], trained_groups)]
    key, chosen = ("group", apart) if len(apart) else ("hash", candidates)  # All chats may open alike.
    return {name: np.flatnonzero(np.isin(index[key], chosen[key])).tolist() for name, index in indexes.items()}


def _earlier_split(settings: Settings) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the index of what the earlier stage trained on, and that of what it held out."""
    run = Path(settings.run_dir)
    moved = run / str(settings.sft.continues)  # The earlier stage is moved there once this one is planned.
    file = (moved if moved.exists() else run / "sft") / "resolved_settings.json"
    values = read_json_object(file)
    sources = parsed_record(values.pop(RECORD_KEY)["caches"])
    earlier = validated(values, file).in_run(run)
    folders = {name: earlier.data_folder / "cache" / source.folder for name, source in sources.items()}
    if not all((folder / META_FILE).exists() for folder in folders.values()):
        log("The earlier stage's caches are gone, so it cannot be checked that it never trained on the held-out chats.")
        return None
    # The indexes are read alone, since new labels change the tokenizer that a cache is opened with.
    indexes = {
        name: np.concatenate([np.fromfile(shard, INDEX) for shard in sorted(folder.glob("*.idx"))])
        for name, folder in folders.items()
    }
    splits = split_sources(earlier, "sft", sources, indexes)
    trained = np.concatenate([indexes[name][split.train] for name, split in splits.items()])
    return trained, np.concatenate([indexes[name][split.val] for name, split in splits.items()])
