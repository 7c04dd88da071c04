"""A run's folder: where its files are, and which checkpoint stands for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from niels_gpt.common.console import log
from niels_gpt.common.storage import move_aside
from niels_gpt.config.demo import suited_to_the_chats
from niels_gpt.config.settings import Settings
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.runtime.errors import UserError, read_json_object

RUNS = Path("runs")


class StageFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last, self.previous, self.best = path / "last.ckpt", path / "previous.ckpt", path / "best.ckpt"
        self.metrics, self.samples = path / "metrics.jsonl", path / "samples.jsonl"
        self.resolved_settings, self.summary = path / "resolved_settings.json", path / "summary.json"
        self.fallback, self.outcome = path / "fallback.json", path / "outcome.json"

    @property
    def started(self) -> bool:
        return self.last.exists()

    def move_aside(self, name: str | None = None) -> None:
        """If it has anything to lose."""
        if self.started or self.best.exists():
            moved = self.path.rename(self.path.with_name(name)) if name else move_aside(self.path)
            log(f"Moved the earlier {self.path.name} stage to {moved}")


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def newest(cls) -> "Run":
        """The run under `runs/` that was trained last. Those that `--restart` moved aside do not count."""
        found = [file for stage in STAGES for file in RUNS.glob(f"*/{stage}/last.ckpt")]
        found = [file for file in found if ".old-" not in file.parents[1].name]
        if not found:
            raise UserError(f"There is no trained run in {RUNS}/. Train one with `fit`, or name a run elsewhere.")
        return cls(max(found, key=lambda file: file.stat().st_mtime_ns).parents[1])

    @property
    def settings_file(self) -> Path:
        return self.path / "run.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def stage(self, name: StageName) -> StageFolder:
        return StageFolder(self.path / name)

    def data_folder(self, settings: Settings) -> Path:
        return settings.in_run(self.path).data_folder

    def exists(self) -> bool:
        return self.settings_file.exists() or any(self.stage(name).path.is_dir() for name in STAGES)

    def final_checkpoint(self) -> Path:
        """Of the last stage that has one: the best, unless the settings ask for the last."""
        for name in reversed(STAGES):
            stage = self.stage(name)
            if stage.best.exists() or stage.started:
                wanted = stage.last if self._stored_choice(stage) == "last" else stage.best
                return next(file for file in (wanted, stage.best, stage.last) if file.exists())
        raise UserError(f"{self.path} has no checkpoint. Train it first: fit --run-dir {self.path}")

    def _stored_choice(self, stage: StageFolder) -> Any:
        if not (STAGES[stage.path.name].starts_from and self.settings_file.exists()):
            return "best"
        stored = read_json_object(self.settings_file)
        try:  # A run that began before `given` was stored may hold the demo's choice for a user's chats.
            values = suited_to_the_chats(stored["settings"], stored["config"]["values"], {*stored.get("given", [])}, [])
            return values["export"]["checkpoint"]
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{self.settings_file} is damaged. Name a checkpoint with --model.") from None
