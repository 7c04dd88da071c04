"""Chats that join a finished SFT stage: they must be of the same job, and their answers replace the earlier ones."""

import os
import shlex
from collections.abc import Collection, Iterator

import numpy as np

from niels_gpt.config.settings import Settings, SFTSettings, StageSettings
from niels_gpt.data.cache import Cache
from niels_gpt.data.split import Split
from niels_gpt.runtime.errors import UserError

SURVEYED_CHATS = 200_000  # of each source
REPLACED = "answers that a later source changes"


def refuse_another_job(settings: Settings, added: Collection[str]) -> None:
    """Refuse the `added` sources if the earlier ones have labels, and one of them shares none."""
    from niels_gpt.data.labels import are_labels, label_key, source_chats  # only further chats need the readers

    sources = {
        name: source
        for name, source in settings.sft.sources.items()
        if source.path and all(map(os.path.exists, source.path))
    }
    chats = {name: source_chats(settings, "sft", name, source, SURVEYED_CHATS) for name, source in sources.items()}
    earlier = [chat for name in sources if name not in added for chat in chats[name]]
    if not (earlier and (settings.sft.label_layers or are_labels(earlier))):
        return
    labels = {label_key(chat[-1]["content"]) for chat in earlier}
    for name in added:
        if chats.get(name) and labels.isdisjoint(label_key(chat[-1]["content"]) for chat in chats[name]):
            paths = shlex.join(path for source in sources.values() for path in source.path)
            raise UserError(
                f"Source {name} has no label in common with what {settings.run_dir} has learned, so it looks like "
                "another job. Give it a --run-dir of its own, or replace this run's model with --restart. "
                f"For one model of both, name all the files: --chat {paths}"
            )


def drop_replaced_answers(options: StageSettings, caches: dict[str, Cache], splits: dict[str, Split]) -> None:
    """Where sources hold the same prompt, take out of `splits` the answers that the last does not give.

    That holds for further chats, and for a specialist. Other chats may well give one prompt several answers.
    """
    if not (isinstance(options, SFTSettings) and (options.added or options.label_layers)):
        return
    names = [name for name in options.sources if name in caches]
    groups, counts = np.unique(
        np.concatenate([np.unique(caches[name].index["group"]) for name in names]), return_counts=True
    )
    exchanges = {name: list(_last_exchanges(caches[name], groups[counts > 1])) for name in names}
    latest: dict[bytes, set[bytes]] = {}
    for name in (name for name in names if options.label_layers or name in options.added):
        own: dict[bytes, set[bytes]] = {}
        for _, prompt, answer in exchanges[name]:
            own.setdefault(prompt, set()).add(answer)
        latest |= own
    for name in names:
        replaced = [row for row, prompt, answer in exchanges[name] if answer not in latest.get(prompt, [answer])]
        splits[name].drop(np.array(replaced, int), REPLACED)


def _last_exchanges(cache: Cache, groups: np.ndarray) -> Iterator[tuple[int, bytes, bytes]]:
    """Each row of those groups, with its token ids before its last answer and from there on."""
    for row in np.flatnonzero(np.isin(cache.index["group"], groups)).tolist():
        ids, is_answer = cache.ids(row), cache.mask(row)
        start = np.flatnonzero(is_answer[1:] & ~is_answer[:-1])[-1] + 1
        yield row, ids[:start].tobytes(), ids[start:].tobytes()
