"""`pl.train`: a neural operator from trajectories."""

from pathlib import Path
from typing import Any

import numpy as np

from prelowd_hpc.api.fitting import fields_with_sources, fit_and_score, source_copy, split_data
from prelowd_hpc.api.inputs import Options
from prelowd_hpc.api.plane_waves import checked_directions, train_on_plane_waves
from prelowd_hpc.architectures.ffno.plane_waves import was_trained_on_plane_waves
from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.building import spec_of
from prelowd_hpc.operators.method_context import SourceModel
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.architecture import SHARED_SETTINGS, Architecture, ModelSpec
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.method import GridScaling, MethodConfig, baseline, built_in_configs
from prelowd_hpc.settings.validation import SettingsConflict, did_you_mean
from prelowd_hpc.training.fit import FitSpec
from prelowd_hpc.training.settings import RECIPES, Model, Pretraining, Training

_REFINING_STEPS = 250  # by default, for a model that was trained on plane waves


def train(
    data: Any,
    *,
    method: str | Path = "ffno",
    dims: int | None = None,
    isotropic: bool = False,
    directions: Any = None,
    model: Operator | None = None,
    config: str = "C1",
    recipe: str = "default",
    validation: Any = None,
    seed: int = 0,
    **options: Any,
) -> Operator:
    """Train a neural operator to map each snapshot to the next, or fine-tune one.

    With `dims`, 1D data trains an FFNO of 2D or 3D: each line stands for plane waves u(x) = f(n . x), which are exact
    solutions there. That model needs no fine-tuning. Fine-tuning a model of fewer dimensions is PreLowD (Hemmasian
    and Barati Farimani, "Pretraining a Neural Operator in Lower Dimensions"). It runs on a GPU if there is one.

    Args:
        data: Anything that `pl.read` takes: a Dataset, a DataArray, a path, or an array or tensor such as
            (trajectories, snapshots, *grid).
        method: The architecture: "ffno", "fno", "attention", "resnet", or the path of your own Python file.
        dims: 2 or 3, to train on the plane waves of 1D data. The model is for the square or cube that has the line's
            length and boundaries along every axis. It needs `isotropic` or `directions`.
        isotropic: Whether the equation is the same in every direction, so that each line is a plane wave in all of
            them. Name any `vectors`: they turn with the wave.
        directions: For any other equation, the unit vector n that each line was solved for, (trajectories, dims). Solve
            it with n_a d/ds in place of the derivative along axis a, and give each direction several lines.
        model: A trained model to fine-tune, of the data's dimension or a lower one. It is left as it is.
        config: Which of that model's weights train: "C1" for all of them, or one of the paper's "C2" to "C8".
        recipe: The values of the settings that you leave out: "default", or "paper" for those of the paper.
        validation: What is held out and only scored: a number of trajectories from the end, or other data. By default
            a fifth of the trajectories, or the last fifth of the time if there are fewer than five.
        seed: The random seed for the initial weights and the order of the batches.
        **options: Those of `pl.read`, such as `axes`, `spacing`, `dt` and `boundaries`; and the keys of a study's
            sections `model` and `training`, such as `width`, `modes`, `iterations` and `learning_rate`.

    Returns:
        A `torch.nn.Module` that maps (batch, channels, *grid) to the next snapshot, in the data's units. Its
        `held_out` has the relative L2 error of a rollout over the held-out data, beside that of persistence.

    Raises:
        PrelowdError: If the data or an option is not valid, or if the training diverges.
    """
    given = Options("pl.train", options, Model, Training)
    source = None if model is None else source_copy(model, "pl.train")
    trajectories = given.trajectories(data, like=source)
    domain, split = trajectories.domain, split_data(trajectories, validation, given)
    if (defaults := RECIPES.get(str(recipe).lower())) is None:
        raise InputError(f"pl.train: recipe is {recipe!r}. {did_you_mean(str(recipe), RECIPES)}")
    brief = {"iterations": _REFINING_STEPS} if was_trained_on_plane_waves(source) else {}
    training = given.settings(Pretraining if domain.dims == 1 else Training, **brief | defaults.get("training", {}))
    if training.unroll >= split.training.shape[1]:
        raise InputError(
            f"pl.train: unroll is {training.unroll}, but {split.training.shape[1]} snapshots are left to train on. "
            "Lower it."
        )
    if dims not in (None, domain.dims) or isotropic or directions is not None:
        _check_plane_waves(domain, dims, isotropic, directions)
        assert dims
        if directions is not None:
            if not isinstance(validation, int | np.integer | None):
                raise InputError("pl.train: with `directions`, give validation as a number of trajectories.")
            directions = checked_directions(directions, trajectories.shape[0], dims)
        target = domain.extended(domain.grid * dims)
        architecture = _architecture(method, given, target, defaults)
        if source or not architecture.architecture.trains_on_plane_waves:
            raise InputError("Only a new FFNO trains on plane waves. Use the method ffno and no `model`, or no dims.")
        return train_on_plane_waves(trajectories, split, target, directions, architecture, training, seed)
    if source is None:
        architecture = _architecture(method, given, domain, defaults)
        spec = FitSpec(domain, split.training, architecture, baseline(), training, seed)
    else:
        architecture = _architecture_of(source, given, domain)
        sources = (SourceModel(source, GridScaling.plain(domain.dims), source.domain),)
        spec = FitSpec(
            domain, split.training, architecture, _fine_tuning(config, architecture), training, seed, sources
        )
    trained = fit_and_score(spec, trajectories, split, "Training")
    trained.fields_with_sources = fields_with_sources(split.training, domain) if domain.dims == 1 else None
    return trained


def _check_plane_waves(domain: Domain, dims: int | None, isotropic: bool, directions: Any) -> None:
    if domain.dims != 1 or not isinstance(dims, int) or dims not in (2, 3):
        raise InputError(
            f"Training on plane waves takes 1D data, and 2 or 3 as --dims (`dims`). The data is {domain.dims}D, and "
            f"dims is {dims!r}. To train in the data's own dimension, leave out dims and isotropic."
        )
    if isotropic == (directions is not None):
        raise InputError(
            f"A line shows one direction, and {dims}D has many. If the equation is the same in all of them, say so "
            "with --isotropic (`isotropic=True`). If not, solve lines for each, and give their `directions`. "
            "Give just one of the two."
        )


def _architecture(method: str | Path, given: Options, domain: Domain, recipe: dict[str, Any]) -> ModelSpec:
    """A new model's, with no more Fourier modes than the grid holds unless the user asks for them."""
    built_in = Architecture.built_in()
    if str(method).endswith(".py"):
        architecture = Architecture(Path(method).stem, Code.read(method))
        architecture.check_text()
    elif (name := str(method).lower()) in built_in:
        architecture = built_in[name]
    elif code := Architecture.installed(str(method)):
        architecture = Architecture(str(method), code)
    else:
        raise InputError(f"pl.train: method is {method!r}. {did_you_mean(name, built_in)} Or give a .py file.")
    for key in ("kind", "file"):
        if key in given:
            raise InputError(f"pl.train has no option {key!r}. Name the architecture as `method`.")
    modes = min(Model().modes, min(domain.grid) // 2 + 1)
    unshared = {"share_axes": False} if domain.vectors else {}
    settings = given.settings(Model, **recipe.get("model", {}) | {"modes": modes} | unshared)
    shared = {key: getattr(settings, key) for key in SHARED_SETTINGS}
    try:
        options = architecture.options(
            settings.options | {key: shared[key] for key in architecture.traits.settings}, "options"
        )
    except SettingsConflict as conflict:
        raise InputError(f"pl.train: {conflict}") from None
    return ModelSpec(architecture, options, settings.scale, settings.predicts, shared, settings.conserve)


def _architecture_of(source: Operator, given: Options, domain: Domain) -> ModelSpec:
    """That of a model which is to be fine-tuned on this domain."""
    if (spec := spec_of(source)) is None:
        raise InputError(
            f"pl.train fine-tunes neural operators, and this model's kind is {source.kind}. To refine an equation on "
            "further data, call pl.discover(data, model=...)."
        )
    if sizes := [key for key in Model.model_fields if key in given]:
        raise InputError(f"pl.train: a fine-tuned model keeps its {sizes[0]}. Leave out that option, or `model`.")
    if source.domain.dims > domain.dims:
        raise InputError(
            f"pl.train: the model is {source.domain.dims}D and the data {domain.dims}D. Weights only move up in "
            "dimension."
        )
    if source.domain.dims < domain.dims and not spec.architecture.moves:
        raise InputError(
            f"pl.train: {source.kind} has no `transfer` from {source.domain.dims}D to {domain.dims}D. Use the FFNO."
        )
    return spec


def _fine_tuning(name: str, spec: ModelSpec) -> MethodConfig:
    known = {key: config for key, config in built_in_configs().items() if config.method.traits.custom}
    if (config := known.get(str(name).upper())) is None:
        raise InputError(f"pl.train: config is {name!r}. {did_you_mean(str(name), known)}")
    try:
        spec.architecture.check_groups(config.name, config.variant.trains)
    except SettingsConflict:
        raise InputError(f"pl.train: {config.name} needs groups(model) in the architecture's file. Use C1.") from None
    return config
