"""The results of runs that format 1 scored."""

from typing import Any


def upgrade_result(result: dict[str, Any], predicted_channels: int) -> dict[str, Any]:
    """The content of a run's result.json, with all the keys that its `errors` have now.

    Format 1 measured only the relative L2 error of all channels together. For a single channel that is its nRMSE, and
    for several no field has a metric. It flagged a rollout as diverged only if that overflowed.
    """
    if all("metrics" in entry for entry in result["errors"].values()):
        return result
    errors = {key: _upgraded(entry, predicted_channels) for key, entry in result["errors"].items()}
    return result | {"errors": errors}


def _upgraded(entry: dict[str, Any], predicted_channels: int) -> dict[str, Any]:
    if "metrics" in entry:
        return entry
    percent = {"model": entry["by_step_percent"], "no_change": entry["no_change_by_step_percent"]}
    nrmse = {side: [[error and error / 100 for error in errors]] for side, errors in percent.items()}
    metrics = {"nrmse": nrmse} if predicted_channels == 1 else {}
    diverged = entry["diverged"] or any(
        persistence is not None and (error is None or error > max(1000, 2 * persistence))
        for error, persistence in zip(*percent.values(), strict=True)
    )
    return {"exploded_at": None} | entry | {"diverged": diverged, "metrics": metrics, "scored_with": list(metrics)}
