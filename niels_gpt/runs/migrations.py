"""Bringing the checkpoints and the `run.json` of earlier releases up to date, in memory."""

from typing import Any

from niels_gpt.config.files import flattened, overridden
from niels_gpt.config.settings import Settings, trains_on_primer_alone
from niels_gpt.runs.records import RunFile

FORMAT_VERSION = 2  # of checkpoints
RUN_FILE_VERSION = 1
OLD_DEMO_SETTINGS = {"sft.steps": 300, "sft.max_repeats": 20, "sft.replay": 0, "export.checkpoint": "last"}


def migrate(checkpoint: dict[str, Any]) -> None:
    if checkpoint["format_version"] == 1:  # `tally` held the state of all callbacks, under the keys that they still use
        tally = checkpoint["tally"]
        checkpoint["callbacks"] = dict.fromkeys(("Schedule", "Cadence", "MetricsWriter", "SampleWriter"), tally)
        checkpoint["callbacks"] |= {"RunCheckpoint": tally, "DivergenceGuard": tally.get("health")}
        if scaler := checkpoint.get("loss_scaler"):
            checkpoint["MixedPrecision"] = scaler
    if checkpoint["settings"]["record"]["precision_reason"] == "as the Trainer was set up":  # from before `own_code`
        checkpoint["provenance"]["stages"][-1]["own_code"] = True
    checkpoint["format_version"] = FORMAT_VERSION


def migrate_run_file(stored: RunFile) -> None:
    """Move the demo's settings under `with_primer`. Earlier releases stored them among the config's own values."""
    if "with_primer" in stored.config.model_fields_set or not stored.settings:
        return
    config = flattened(stored.config.values, whole_sources=True)
    demo = {key: config.pop(key) for key, value in OLD_DEMO_SETTINGS.items() if config.get(key) == value}
    if "sft.steps" in demo:
        demo |= {"sft.epochs": None}
    stored.config.values, stored.config.with_primer = overridden({}, config), overridden({}, demo)

    # The first release did not record `given`, and let the demo's choice of checkpoint pass on to a user's chats.
    current, defaults = flattened(stored.settings), flattened(Settings().model_dump())
    stored.given += [key for key in demo.keys() - {"sft.epochs"} if current[key] not in (demo[key], defaults[key])]
    if "sft.steps" in demo and current["sft.time"]:
        stored.given.append("sft.time")
    if "export.checkpoint" in demo.keys() - stored.given and not trains_on_primer_alone(stored.settings):
        stored.settings["export"]["checkpoint"] = "best"
