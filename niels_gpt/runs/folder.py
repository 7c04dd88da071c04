"""A run's folder: where its files are, and which checkpoint stands for it."""

from dataclasses import dataclass
from pathlib import Path

from niels_gpt.common.console import log
from niels_gpt.common.paths import absolute_path
from niels_gpt.common.storage import json_bytes, move_aside
from niels_gpt.config.settings import Settings, validated
from niels_gpt.config.stages import STAGES, StageName
from niels_gpt.runs.migrations import RUN_FILE_VERSION, migrate_run_file
from niels_gpt.runs.records import RunFile
from niels_gpt.runtime.errors import UserError, check_format_version, read_json_object

RUNS = Path("runs")


class StageFolder:
    """The folder of one stage of a run, such as `sft`, or `sft.old-1` once it has been moved aside."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last, self.previous, self.best = path / "last.ckpt", path / "previous.ckpt", path / "best.ckpt"
        self.metrics, self.samples = path / "metrics.jsonl", path / "samples.jsonl"
        self.resolved_settings, self.summary = path / "resolved_settings.json", path / "summary.json"
        self.fallback, self.outcome = path / "fallback.json", path / "outcome.json"
        self.finish_request = path / "finish-requested"

    @classmethod
    def named_by(cls, path: Path) -> "StageFolder | None":
        """Return the stage folder that `path` is, or whose best or last checkpoint it is."""
        folder = path.parent if path.name in ("best.ckpt", "last.ckpt") else path
        found = cls(folder if folder.parent.name else folder.resolve())  # Its name and its run must show in its path.
        return found if found.stage in STAGES and found.begun else None

    @property
    def stage(self) -> StageName:
        return self.path.name.partition(".old-")[0]

    @property
    def run(self) -> "Run":
        return Run(self.path.parent)

    @property
    def has_checkpoint(self) -> bool:
        return self.started or self.best.exists()

    @property
    def begun(self) -> bool:
        """Whether training has begun, even if it has saved nothing yet."""
        return self.has_checkpoint or self.resolved_settings.exists()

    @property
    def started(self) -> bool:
        """Whether there is a checkpoint to resume from."""
        return self.last.exists()

    def move_aside(self, name: str | None = None) -> None:
        """Rename the folder to `name` or to `STAGE.old-N`, if it holds a checkpoint."""
        if self.has_checkpoint:
            moved = self.path.rename(self.path.with_name(name)) if name else move_aside(self.path)
            log(f"Moved the earlier {self.path.name} stage to {moved}. It stays usable as --model {moved}")

    def checkpoint(self) -> Path:
        """Return the checkpoint that stands for the stage: the best, unless the settings ask for the last."""
        if not self.has_checkpoint:
            resume = f"If it has stopped, resume it with `niels-gpt fit --stage {self.stage} --run-dir {self.run.path}`"
            raise UserError(f"{self.path} has no checkpoint yet. {resume}.{self.run.earlier_model_hint(self.stage)}")
        if self.path.name == self.stage:
            takes_last = self.run.takes_last_checkpoint(self.stage)
        else:  # The run's settings are those of the stage that took its place.
            takes_last = self.outcome.exists() and read_json_object(self.outcome).get("checkpoint") == self.last.name
        return self.last if self.started and (takes_last or not self.best.exists()) else self.best


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def newest(cls) -> "Run":
        """Return the run under `runs/` that was worked on last, even if it has no checkpoint.

        Those that `--restart` moved aside do not count.
        """
        signs_of_work = (".run.lock", "run.json", *(f"{stage}/last.ckpt" for stage in STAGES))
        files = [file for name in signs_of_work for file in RUNS.glob(f"*/{name}")]
        dated = [(file.stat().st_mtime_ns, file.relative_to(RUNS).parts[0]) for file in files]
        dated = [(time, name) for time, name in dated if ".old-" not in name]
        if not dated:
            raise UserError(f"There is no trained run in {RUNS}/. Train one with `fit`, or name a run elsewhere.")
        run = cls(RUNS / max(dated)[1])
        if not any(run.stage(name).begun or run.moved_aside(name) for name in STAGES):
            raise UserError(
                f"The newest run, {run.path}, has not begun to train. Repeat its `fit`, or name another run."
            )
        return run

    @property
    def settings_file(self) -> Path:
        return self.path / "run.json"

    @property
    def rows(self) -> Path:
        """The folder of the rows that were given in memory."""
        return Path(absolute_path(self.path / "rows"))

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def stage(self, name: StageName) -> StageFolder:
        return StageFolder(self.path / name)

    def data_folder(self, settings: Settings) -> Path:
        return settings.in_run(self.path).data_folder

    def exists(self) -> bool:
        return self.settings_file.exists() or any(self.stage(name).path.is_dir() for name in STAGES)

    def moved_aside(self, name: StageName) -> list[StageFolder]:
        """Return the earlier stages of this name that hold a model, oldest first."""
        paths = sorted(self.path.glob(f"{name}.old-*"), key=lambda path: (len(path.name), path.name))
        return [folder for folder in map(StageFolder, paths) if folder.has_checkpoint]

    def earlier_model_hint(self, name: StageName) -> str:
        """Return a sentence, with a space in front, that names the model from before the present stage `name`."""
        stages_before = list(STAGES)[: list(STAGES).index(name)]
        earlier = [self.stage(each) for each in stages_before if self.stage(each).has_checkpoint]
        earlier += self.moved_aside(name)
        return f" The earlier model is still there: --model {earlier[-1].checkpoint()}" if earlier else ""

    def final_checkpoint(self) -> Path:
        """Return the checkpoint of the last stage that has begun. An earlier stage never stands in for it."""
        for name in reversed(STAGES):
            if self.stage(name).begun or self.moved_aside(name):
                return self.stage(name).checkpoint()
        raise UserError(f"{self.path} has no checkpoint. Train it first: fit --run-dir {self.path}")

    def read_settings_file(self) -> RunFile:
        values = read_json_object(self.settings_file)
        check_format_version(values.get("format_version"), RUN_FILE_VERSION, self.settings_file)
        try:
            json_bytes(values)  # it will be written again, which NaN cannot be
            stored = RunFile.model_validate(values)
        except ValueError:
            raise UserError(f"{self.settings_file} is damaged") from None
        if stored.settings:
            stored.settings = validated(stored.settings, self.settings_file).model_dump()
        migrate_run_file(stored)
        return stored

    def takes_last_checkpoint(self, name: StageName) -> bool:
        """Tell whether the run's settings ask for that stage's last checkpoint instead of its best."""
        if not (STAGES[name].starts_from and self.settings_file.exists()):
            return False
        try:
            return validated(self.read_settings_file().settings).export.checkpoint == "last"
        except UserError as error:
            raise UserError(f"{str(error).rstrip('.')}. Name a checkpoint with --model.") from None


def checkpoint_of(folder: Path) -> Path | None:
    """Return the checkpoint that the folder of a run or of a stage stands for, or None for any other path."""
    if Run(folder).exists():
        return Run(folder).final_checkpoint()
    stage = StageFolder.named_by(folder) if folder.is_dir() else None
    return stage.checkpoint() if stage else None
