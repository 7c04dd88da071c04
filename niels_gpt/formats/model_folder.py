"""The files of a model from elsewhere: a local folder, or a repository on the Hugging Face hub."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any, Self

import yaml

from niels_gpt.common.console import log
from niels_gpt.common.paths import user_path
from niels_gpt.formats.weights import EMBEDDING, HEAD, StoredWeights, map_weights
from niels_gpt.runs.folder import RUNS
from niels_gpt.runs.provenance import PRIVATE_TAG, TASK_FILE, Base
from niels_gpt.runtime.bundle import WEIGHTS_FILE
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.errors import UserError, read_json_object

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
MODEL_KINDS = "a run directory, a checkpoint, a bundle, a Transformers or PEFT folder or a hub id (owner/name)"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HUB_TIMEOUT_SECONDS = 10
_UNTAGGED_PRIVATE = ": local files, with no credit given\n"  # in a card of the first release, which had no tag then
# These decide whether the weights are worth fetching. The README is not needed, and many caches lack it.
_SMALL_FILES = [
    *("config.json", ADAPTER_CONFIG, "generation_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", TASK_FILE),
    "additional_chat_templates/tool_use.jinja",
]


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    hub_id: str | None = None
    offline: bool = False

    @classmethod
    def from_hub(cls, hub_id: str) -> Self:
        """Fetch the small files. A model that is in the hub's local cache opens without a network."""
        from huggingface_hub import errors, model_info, try_to_load_from_cache

        try:
            model_info(hub_id, timeout=HUB_TIMEOUT_SECONDS)
        except errors.RepositoryNotFoundError:
            raise UserError(
                f"{hub_id} does not exist here, nor on the Hugging Face hub. Check its spelling; "
                "for a private model, run `hf auth login`."
            ) from None
        except Exception as error:  # the HTTP client, and so its errors, differ between versions of the library
            with suppress(errors.HFValidationError):
                if any(isinstance(try_to_load_from_cache(hub_id, name), str) for name in _SMALL_FILES):
                    return cls(_snapshot(hub_id, _SMALL_FILES, None, offline=True), hub_id, offline=True)
            raise UserError(
                f"{hub_id} does not exist here, and the Hugging Face hub cannot be asked for it ({error!r:.200}). "
                "Check its spelling and the network."
            ) from None
        return cls(_snapshot(hub_id, ["README.md", *_SMALL_FILES], None, offline=False), hub_id)

    def fetch(self, patterns: list[str]) -> None:
        """Bring further files, from the same commit as the first. A local folder has all that it will have."""
        if self.hub_id:
            log(f"Loading {self.hub_id} from {'the cache of ' if self.offline else ''}the Hugging Face hub")
            _snapshot(self.hub_id, patterns, self.path.name, self.offline)

    def fetch_weights(self) -> list[str]:
        """Bring the safetensors files, and return their names."""
        files, index = [WEIGHTS_FILE], self.path / f"{WEIGHTS_FILE}.index.json"
        if index.exists() and not (self.path / WEIGHTS_FILE).exists():
            files = sorted(set(map(str, read_json_object(index)["weight_map"].values())))
        for file in files:
            if not re.fullmatch(r"[\w.-]+\.safetensors", file):
                raise UserError(f"{index} names {file!r:.100}, which is no safetensors file in its folder")
        self.fetch(files)
        return files

    def transformers_weights(self, config: ModelConfig) -> StoredWeights:
        """Bring the weights of a Transformers model, and return them unread."""
        return map_weights(self.path, self.fetch_weights(), (EMBEDDING, HEAD) if config.tie_embeddings else None)

    def credit(self) -> Base:
        """Return the model's name and what its card says about its licence and private data."""
        readme = self.path / "README.md"
        card = readme.read_text("utf-8-sig", errors="replace") if readme.is_file() else ""
        stated = _front_matter(card)
        base: Base = {"name": self.hub_id or self.path.resolve().name, "licence": None}
        if licences := stated.get("license_name") or stated.get("license"):
            licence = licences if isinstance(licences, str) else ", ".join(map(str, licences))
            base["licence"] = licence if licence.isprintable() else None
        if stated.get("license_name"):
            base["custom_licence"] = True
        if PRIVATE_TAG in stated.get("tags", []) or _UNTAGGED_PRIVATE in card:
            base["private"] = True
        return base


def find_folder(name: str) -> ModelFolder:
    """Return the local folder or the hub repository that `name` stands for. A mistyped path is not sent to the hub."""
    if (path := user_path(name)).is_dir():
        return ModelFolder(path)
    if path.exists():
        raise UserError(f"{path} is a pipe or a device. Give {MODEL_KINDS}.")
    looks_like_a_path = path.suffix == ".ckpt" or path.parent == RUNS or path.parent.exists()
    if HUB_ID.fullmatch(name) and not looks_like_a_path:
        return ModelFolder.from_hub(name)
    raise UserError(f"{name} does not exist. Give {MODEL_KINDS}.")


def _snapshot(hub_id: str, patterns: list[str], commit: str | None, offline: bool) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    class Bar(utils.tqdm):
        """This bar is shown on a terminal alone. The library's own switch would hold for the whole process."""

        __init__ = partialmethod(utils.tqdm.__init__, disable=None)

    try:
        found = snapshot_download(
            hub_id, revision=commit, allow_patterns=patterns, local_files_only=offline, tqdm_class=Bar
        )
    except errors.GatedRepoError:
        raise UserError(f"{hub_id} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except errors.IncompleteSnapshotError as error:
        raise UserError(f"{hub_id} is only in part on this machine. {error}") from None
    except Exception as error:
        raise UserError(
            f"Cannot fetch {hub_id} ({error!r:.200}). Check the network and the free disk space, then try again."
        ) from None
    return Path(found)


def _front_matter(card: str) -> dict[str, Any]:
    """Return the YAML front matter of a model card, or nothing if it has none that is readable."""
    front_matter = re.match(r"\s*---[^\S\n]*\n(.*?)\n---", card, re.DOTALL)
    with suppress(Exception):  # PyYAML raises more than its own errors
        return dict(yaml.load(front_matter[1], yaml.BaseLoader)) if front_matter else {}  # strings, lists and dicts
    return {}
