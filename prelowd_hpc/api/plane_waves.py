"""The part of `pl.train` that makes a 2D or 3D neural operator from 1D data, by training on plane waves."""

import dataclasses
import logging
from typing import Any

import numpy as np
import torch

from prelowd_hpc.api.fitting import DataSplit, fit_and_score
from prelowd_hpc.architectures.ffno.ffno import FFNO
from prelowd_hpc.errors import InputError
from prelowd_hpc.evaluation.errors import predicted_channels, relative_error
from prelowd_hpc.evaluation.rollouts import predictor
from prelowd_hpc.io.digests import Digests, TrainingData
from prelowd_hpc.io.trajectories import Trajectories
from prelowd_hpc.numerics.data_info import DataInfo
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.architecture import ModelSpec
from prelowd_hpc.plugins.method import baseline
from prelowd_hpc.training.fit import FitSpec
from prelowd_hpc.training.plane_waves import PlaneWaveBatches, PlaneWaves
from prelowd_hpc.training.settings import Training

log = logging.getLogger(__name__)


def checked_directions(given: Any, lines: int, dims: int) -> np.ndarray:
    """The user's `directions` as unit vectors, (lines, dims)."""
    try:
        directions = np.array(given, dtype=float)
    except (TypeError, ValueError):
        directions = np.empty(0)
    if directions.shape != (lines, dims) or not np.allclose(np.linalg.norm(directions, axis=1), 1, atol=1e-4):
        raise InputError(
            f"pl.train: directions must hold a unit vector for each trajectory, so have the shape ({lines}, {dims}) "
            f"and rows of length 1. It has the shape {directions.shape}."
        )
    return directions


def train_on_plane_waves(
    data: Trajectories,
    split: DataSplit,
    target: Domain,
    directions: np.ndarray | None,
    architecture: ModelSpec,
    training: Training,
    seed: int,
) -> Operator:
    """Train the FFNO of `target` on the lines, and score it on the plane waves of those that are held out.

    Args:
        data: The lines.
        split: Those to train on, which are the first, and those to score.
        target: The square or cube, with whole vectors.
        directions: A unit vector for each line, (lines, dims), or None for an isotropic equation.
        architecture: An FFNO.
        training: The optimiser's settings.
        seed: The random seed for the weights, the batches and the directions.
    """
    line = data.domain
    if missing := [name for name in target.channels if name not in line.channels]:
        log.warning(
            "The lines have no %s, so the model learns nothing of a flow across a wave, and suits only flows without "
            "vorticity. For others, give lines that carry those components too.",
            " or ".join(missing),
        )
    if len(line.predicted) > 1 and not line.vectors:
        log.info("All fields are taken for scalars. If some are a vector's components, name its `vectors`.")
    # A vector turns with its wave, which a constant that was taken from one component would not.
    offsets = [data.info.offset_of(place) for place in range(len(line.channels))]
    is_turned = [any(name in vector for vector in line.vectors) for name in line.channels]
    restored = torch.tensor(offsets)[:, None] * torch.tensor(is_turned)[:, None]
    lines, held_out = split.training + restored, split.held_out + restored
    if directions is not None and len(lines) > len(directions):  # very long ones have been cut into pieces
        raise InputError("pl.train: these lines are too long for `directions`. Thin them with `time_stride`.")
    own, others = (None, None) if directions is None else (directions[: len(lines)], directions[-len(held_out) :])

    none = lines.new_empty(0, lines.shape[1], len(target.channels), *target.grid)
    spec = FitSpec(target, none, architecture, baseline(), training, seed, waves=PlaneWaves(lines, line, own))
    model = fit_and_score(spec, data, split._replace(held_out=none), "Training on plane waves")
    assert isinstance(model, FFNO)
    assert model.data_info
    model.data_info = _lifted_info(model.data_info, line, target)
    repeats = TrainingData((Digests.of(lines.numpy()),)).rows_in(Digests.of(held_out.numpy())) if len(held_out) else []
    if rows := [row for row in range(len(held_out)) if row not in repeats]:
        waves = PlaneWaves(held_out[rows], line, None if others is None else others[rows])
        error, persistence = _rollout_errors(PlaneWaveBatches(model, waves))
        less = f", less {len(repeats)} that were trained on" * bool(repeats)
        description = f"plane waves of {split.description}{less}"
        model.held_out = {"error": error, "persistence": persistence, "description": description}
        if directions is None and not error < persistence / 2:
            log.warning(
                "On held-out plane waves the error is %.3g%%, and that of persistence %.3g%%. Either the training was "
                "too short, or the equation is not isotropic. It is not if a scalar is carried one way, as in "
                "advection or Burgers' equation. If a field is a velocity, name it in `vectors`.",
                *(100 * error, 100 * persistence),
            )
    return model


def _lifted_info(info: DataInfo, line: Domain, target: Domain) -> DataInfo:
    """Extend the `DataInfo` of 1D data on `line` to its plane waves on `target`. Every axis gets the line's spacing.

    A vector rotates with the wave, so each component gets no offset and the range [-m, m], where m is the largest
    magnitude of any of its components.
    """
    offsets, ranges, units = [], [], []
    for name in target.channels:
        places = line.indices([one for one in target.vector_of(name) if one in line.channels])
        largest = max(abs(end) for place in places for end in info.value_range[place])
        is_scalar = target.vector_of(name) == (name,)
        offsets.append(info.offset_of(places[0]) if is_scalar else 0.0)
        ranges.append(info.value_range[places[0]] if is_scalar else (-largest, largest))
        units.append(info.units_of(places[0]))
    return dataclasses.replace(
        info,
        spacing=info.spacing * target.dims,
        length_units=info.length_units * target.dims,
        field_units=tuple(units),
        offsets=tuple(offsets),
        value_range=tuple(ranges),
    )


@torch.no_grad()
def _rollout_errors(waves: PlaneWaveBatches) -> tuple[float, float]:
    """The mean relative L2 error of the model and of persistence, over a rollout of each line in its own direction."""
    domain, errors = waves.line_model.domain, []
    for row, truth in enumerate(waves.lines):
        states = [truth[:1]]
        predict = predictor(waves.aimed_at(row), truth.shape[2:])
        for _ in truth[1:]:
            states.append(predict(states[-1]))
        following = predicted_channels(truth[1:], domain)
        guesses = (predicted_channels(u, domain) for u in (torch.cat(states[1:]), truth[:1]))
        errors.append(torch.stack([relative_error(guess, following) for guess in guesses]))
    ours, still = torch.cat(errors, 1).double()
    counts = still.isfinite()  # a snapshot that is zero has no relative error
    return ours[counts].nan_to_num(torch.inf, torch.inf).mean().item(), still[counts].mean().item()
