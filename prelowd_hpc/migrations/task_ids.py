"""The form in which settings are hashed into a task's id.

Stored work is found by its id, so a computation must keep the id that the first release to offer it gave it. These
functions take a task's full settings, and leave out whatever that release did not hash.
"""

from collections.abc import Mapping
from typing import Any

from prelowd_hpc.migrations.studies import ADDED_SETTINGS

# What format 1 hashed even when it was empty or zero. Any other key enters only with a value.
_OF_GENERATION = {"pde", "coefficient", "dims", "resolution", "samples", "snapshots", "dt", "solver_dt", "seed"}
_OF_RUN = {"data", "validation", "model", "training", "samples", "seed", "parent", "trainable"}


def hashed_section(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """A section of a study, without the added settings that are at their earlier behaviour."""
    added = ADDED_SETTINGS.get(section, {})
    return {key: value for key, value in values.items() if key not in added or value != added[key]}


def hashed_model(settings: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """A model's settings.

    Args:
        settings: `ModelSpec.identity`.
        shared: The study's width, modes, layers, share_axes and readout. Format 1 hashed all five for its two
            architectures, whether they took them or not.
    """
    hashed = hashed_section("model", settings)
    if "code" in hashed or hashed["kind"] not in ("ffno", "fno"):
        return hashed
    further = {key: value for key, value in hashed.pop("options").items() if key not in shared}
    further = {key: value for key, value in further.items() if (key, value) != ("images", False)}
    return hashed | dict(shared) | ({"options": further} if further else {})


def hashed_generation(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A generated dataset's settings. Format 1 had only datasets of one channel."""
    kept = {key: value for key, value in settings.items() if value or key in _OF_GENERATION}
    return {key: value for key, value in kept.items() if (key, value) != ("channels", 1)}


def hashed_run(settings: Mapping[str, Any], *, uses_vectors: bool) -> dict[str, Any]:
    """A run's settings.

    Args:
        settings: All that decides the run's numbers.
        uses_vectors: Whether anything in the run treats a vector's components unlike scalars. Format 1 took no vectors
            from files, so a run that they cannot affect keeps the id that it had without them.
    """
    values = dict(settings)
    if values["domain"].keys() == {"vectors"} and not uses_vectors:
        del values["domain"]
    for section in values.keys() & {"training", "split", "rate"}:
        values[section] = values[section] and hashed_section(section, values[section])
    return {key: value for key, value in values.items() if value or key in _OF_RUN or (key, value) == ("fold", 0)}
