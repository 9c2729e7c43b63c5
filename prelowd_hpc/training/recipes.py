"""Recipes: named sets of values for the keys of `model`, `training` and `pretraining` that a user leaves out."""

from typing import Any, NamedTuple


class Recipe(NamedTuple):
    """How each section departs from the paper's values, which are those of the classes `Model` and `Training`."""

    model: dict[str, Any]
    training: dict[str, Any]
    pretraining: dict[str, Any]  # for lines and plane waves, whose steps are cheap


_STABLE = {"schedule": "one-cycle", "loss": "channels", "relative_noise": 0.05, "select": True}

RECIPES = {
    "default": Recipe(
        model={"width": 32, "share_axes": False, "scale": "channels", "predicts": "change", "conserve": True},
        training=_STABLE | {"iterations": 1000, "batch_size": 4, "learning_rate": 3e-3},
        pretraining=_STABLE | {"iterations": 4000, "batch_size": 16, "learning_rate": 3e-3},
    ),
    "paper": Recipe({}, {}, {}),
}
