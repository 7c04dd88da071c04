"""Bringing the checkpoints of earlier releases up to date, in memory."""

from typing import Any

FORMAT_VERSION = 2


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
