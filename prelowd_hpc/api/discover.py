"""`pl.discover`: a PDE from trajectories."""

import dataclasses
from typing import Any

from prelowd_hpc.api.fitting import fit_and_score, source_copy, split_data
from prelowd_hpc.api.inputs import Options
from prelowd_hpc.errors import InputError
from prelowd_hpc.operators.method_context import SourceModel
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.architecture import Architecture, ModelSpec
from prelowd_hpc.plugins.method import GridScaling, built_in_configs
from prelowd_hpc.training.fit import FitSpec
from prelowd_hpc.training.settings import Model, Rates, Training


def discover(
    data: Any, *, model: Operator | None = None, validation: Any = None, seed: int = 0, **options: Any
) -> Operator:
    """Find the right-hand side of a PDE from its solutions.

    It is a sparse regression on a library of terms, in the manner of PDE-FIND (Rudy et al., 2017), whose coefficients
    are fitted through an ETDRK time integrator. This is a study's R0, and with `model` its R1.

    Args:
        data: Anything that `pl.read` takes: a Dataset, a DataArray, a path, or an array or tensor such as
            (trajectories, snapshots, x).
        model: An equation that this function found on 1D data, to refine on data of more dimensions.
        validation: What is held out and only scored: a number of trajectories from the end, or other data. By default
            a fifth of the trajectories, or the last fifth of the time if there are fewer than five.
        seed: Of the snapshots that the fit draws.
        **options: Those of `pl.read`, such as `axes`, `spacing`, `dt` and `boundaries`; and the keys of a study's
            section `rate`, such as `degree`.

    Returns:
        A `torch.nn.Module` that solves the equation from one snapshot, (batch, channels, *grid), to the next.
        `pl.rollout` solves it on any grid in 1D, 2D or 3D. Its `held_out` has the relative L2 error of a rollout over
        the held-out data, beside that of persistence.

    Raises:
        PrelowdError: If the data or an option is not valid.
    """
    given = Options("pl.discover", options, Rates)
    source = None if model is None else source_copy(model, "pl.discover")
    config = built_in_configs()["R0" if source is None else "R1"]
    if source is not None and (source.kind != config.method.name or source.domain.dims > 1):
        raise InputError(
            "pl.discover: give as `model` an equation that it found on 1D data. pl.train fine-tunes networks."
        )
    config = dataclasses.replace(config, options=given.settings(Rates).identity() | config.options)
    trajectories = given.trajectories(data, like=source)
    domain, split = trajectories.domain, split_data(trajectories, validation, given)
    unused = ModelSpec(Architecture.find(Model().kind), {})
    if source is None:
        if domain.dims > 1:
            raise InputError(f"pl.discover needs 1D data, and this is {domain.dims}D. pl.train takes any dimension.")
        spec = FitSpec(domain, split.training, unused, config.pretraining, Training(), seed, is_pretraining=True)
    else:
        info, known = trajectories.info, source.data_info or trajectories.info
        spacing = tuple(ratio or 1.0 for ratio in info.spacing_ratios(known, domain.dims))
        scaling = GridScaling(tuple(range(domain.dims)), spacing, info.dt_ratio(known) or 1.0)
        spec = FitSpec(
            domain, split.training, unused, config, Training(), seed, (SourceModel(source, scaling, source.domain),)
        )
    return fit_and_score(spec, trajectories, split, "Discovering")
