"""`pl.discover`: a PDE from trajectories."""

import dataclasses
from typing import Any

from prelowd_hpc.api.fitting import fit_and_score, source_copy, split_data
from prelowd_hpc.api.inputs import Options
from prelowd_hpc.discovery.model import EquationModel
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
    """Find the PDE that made some trajectories, in 1D, 2D or 3D.

    It is a sparse regression on a library of terms in weak form (Messenger and Bortz, 2021), which noise hardly
    disturbs, followed by Gauss-Newton steps through an ETDRK4 integrator. This is a study's R0, and with `model`
    its R1.

    Args:
        data: Anything that `pl.read` takes: a Dataset, a DataArray, a path, or an array or tensor such as
            (trajectories, snapshots, x). One trajectory is enough.
        model: An equation that this function found, usually in fewer dimensions. It is lifted to `data`, and kept
            unless that shows a better one. So one trajectory decides between the lifts that fit 1D data alike.
        validation: What is held out and only scored: a number of trajectories from the end, or other data. By default
            a fifth of the trajectories, or the last fifth of the time if there are fewer than five.
        seed: The random seed for the snapshots and the noise that the fit draws.
        **options: Those of `pl.read`, such as `axes`, `spacing`, `dt` and `boundaries`; and the keys of a study's
            section `rate`, such as `terms=["sin(u)"]`, `degree` and `lift`.

    Returns:
        A `torch.nn.Module` that solves the equation from one snapshot, (batch, channels, *grid), to the next.
        `equation()` returns the equation, with its uncertainties and diagnosis, and `pl.rollout` solves it on any grid
        in 1D, 2D or 3D. `held_out` has the relative L2 error of a rollout over the held-out data, beside that of
        persistence. If the fit is poor, a warning says why.

    Raises:
        PrelowdError: If the data or an option is not valid.
    """
    given = Options("pl.discover", options, Rates)
    source = None if model is None else source_copy(model, "pl.discover")
    if source is not None and not isinstance(source, EquationModel):
        raise InputError("pl.discover: give as `model` an equation that it found. pl.train fine-tunes networks.")
    config = built_in_configs()["R0" if source is None else "R1"]
    config = dataclasses.replace(config, options=given.settings(Rates).identity() | config.options)
    trajectories = given.trajectories(data, like=source, centre=True)
    domain, info, split = trajectories.domain, trajectories.info, split_data(trajectories, validation, given)
    unused = ModelSpec(Architecture.find(Model().kind), {})
    spec = FitSpec(domain, split.training, unused, config.pretraining, Training(), seed, is_pretraining=True, info=info)
    if source is not None:
        known = source.data_info or info
        spacing = source.spacing_at([ratio or 1.0 for ratio in info.spacing_ratios(known, domain.dims)])
        ratios = tuple(step / source.spacing[0] for step in spacing)
        scaling = GridScaling(tuple(range(domain.dims)), ratios, info.dt_ratio(known) or 1.0)
        sources = (SourceModel(source, scaling, source.domain),)
        spec = dataclasses.replace(spec, config=config, sources=sources, is_pretraining=False)
    return fit_and_score(spec, trajectories, split, "Discovering")
