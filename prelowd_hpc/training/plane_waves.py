"""Training an FFNO of 2D or 3D on plane waves, which are exact solutions there and cost what lines do.

`architectures.ffno.plane_waves` has the network's side. Here are the lines, their directions and their batches.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prelowd_hpc.architectures.ffno.ffno import FFNO
from prelowd_hpc.architectures.ffno.plane_waves import PlaneWaveFFNO, fourier_weights
from prelowd_hpc.numerics.boundaries import BoundaryPadding
from prelowd_hpc.numerics.directions import rotation_in_sequence
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.fast_paths import fold_all, form_for, holding
from prelowd_hpc.operators.scaling import fit_scales, shrink_last_layer
from prelowd_hpc.training.selection import MOST_ROLLED_OUT

Doubles = NDArray[np.float64]
_BATCHES = 3  # a random stream of the seed, apart from those of `batches`
_PROFILE_NOISE = 0.03  # of a profile's standard deviation, so that a teacher also shows the waves that the samples lack


@dataclass(frozen=True)
class PlaneWaves:
    """1D trajectories f(s, t), which stand for the solutions u(x, t) = f(n . x, t) of the target's equation.

    Attributes:
        lines: (samples, snapshots, channels, points).
        domain: Theirs. Its channels are the target's, but for vector components that are zero.
        directions: Each line's unit vector n, (samples, dims), with its vectors' components along the target's axes.
            None if the equation is isotropic: then every line is a plane wave in every direction, and its vectors'
            first components point along it.
        lengths: The length of each of the target's axes over that of a line. By default 1.
        teacher: If given, the lines are only profiles, and what follows each is this model's prediction.
    """

    lines: Tensor
    domain: Domain
    directions: Doubles | None = None
    lengths: tuple[float, ...] = ()
    teacher: FFNO | None = None

    @classmethod
    def remembered_by(cls, teacher: FFNO, samples: Tensor, domain: Domain) -> "PlaneWaves":
        """Stand in for the lines that a model was pretrained on, so that fine-tuning does not make it forget them.

        Args:
            teacher: The model before fine-tuning. It is copied.
            samples: The target's trajectories, (samples, snapshots, channels, *grid). Up to 256 of their rows along the
                first axis become the profiles.
            domain: The target's.
        """
        some = samples[:16].flatten(4).movedim(-1, 1).flatten(0, 1)
        rows = some[np.random.default_rng(0).permutation(len(some))[:256]]
        lengths = tuple(points / domain.grid[0] for points in domain.grid)
        return cls(rows, domain.reduced(1, domain.channels, domain.grid[:1]), None, lengths, copy.deepcopy(teacher))


class PlaneWaveBatches:
    """Draws the plane waves of each step, all of one direction. They follow from the seed and the step alone.

    Args:
        model: The FFNO that trains, on its device.
        waves: The lines.
        set_aside: How many of the last lines are in no batch, and only in `rollouts`.

    Attributes:
        line_model: The FFNO on the plane waves that were drawn last.
        lines: With all the model's channels, on a grid that holds the shortest waves along a diagonal.
    """

    def __init__(self, model: FFNO, waves: PlaneWaves, set_aside: int = 0) -> None:
        target, given, self._model, self._waves = model.domain, waves.domain, model, waves
        line = dataclasses.replace(
            target.reduced(1, target.channels), boundaries=given.boundaries, fixed_values=given.fixed_values
        )
        padding = line.padded_shape([4])[0] / 4
        lengths = np.array(waves.lengths or [1.0] * target.dims)
        periods = lengths * np.array(target.padded_shape(target.grid)) / target.grid / padding
        # The line holds the shortest wave of the target's grid, along a diagonal, but at most twice the model's modes.
        modes = np.linalg.norm(model.options["modes"] / periods)
        finest = np.linalg.norm(target.grid / lengths) * padding
        points = 4 * math.ceil(min(finest, 4 * modes) / padding / 4)
        line = dataclasses.replace(line, grid=(points,))
        self.line_model = PlaneWaveFFNO(model, line, periods)
        self.lines = _resampled(_with_channels(waves.lines[:], given, line), line, points)
        self._teacher = PlaneWaveFFNO(waves.teacher.to(model.readout.weight), line, periods) if waves.teacher else None
        self._projection = self.line_model.series.projection.to(model.readout.weight)
        self._trained = [weight for weight in fourier_weights(model) if weight.requires_grad]
        trained = len(self.lines) - set_aside
        self._rolled_out = range(trained, len(self.lines)) or range(min(trained, MOST_ROLLED_OUT))
        self._groups = [np.arange(trained)]
        if waves.directions is not None:
            kinds = np.unique(waves.directions[:trained], axis=0, return_inverse=True)[1].ravel()
            self._groups = [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]

    def initialise(self) -> None:
        """Make a model with random weights ready: fit its scales to the lines, and put its weights on their series."""
        model = self._model
        fit_scales(self.line_model, self.lines)
        for axis in range(model.domain.dims) if model.has_scales else ():  # an odd mirror image allows no offset
            model.channel_mean[torch.tensor(model.domain.reflection_signs(axis)) < 0] = 0
        if model.predicts == "change":
            shrink_last_layer(model, self.lines.new_zeros(1, len(model.domain.channels), *model.domain.grid))
        self.project_weights()

    def aim(self, number: int, seed: int = 0) -> NDArray[np.int64]:
        """Turn `line_model` to this direction of an evenly spread sequence, and return the lines that have it."""
        if self._waves.directions is None:
            frame = rotation_in_sequence(self._model.domain.dims, number + 1000 * seed)
            self.line_model.aim(frame[:, 0], frame)
            if self._teacher:
                self._teacher.aim(frame[:, 0], frame)
            return self._groups[0]
        sweep, place = divmod(number, len(self._groups))
        rows = self._groups[np.random.default_rng([_BATCHES, seed, sweep, 1]).permutation(len(self._groups))[place]]
        self.line_model.aim(self._waves.directions[rows[0]])
        return rows

    def batch(self, step: int, seed: int, size: int, unroll: int) -> tuple[Tensor, Tensor]:
        """Aim `line_model`, and return inputs (size, channels, points) and targets (size, unroll, channels, points)."""
        rng, unroll = np.random.default_rng([_BATCHES, seed, step]), min(unroll, self.lines.shape[1] - 1)
        rows = torch.from_numpy(rng.choice(self.aim(step, seed), size))
        times = torch.from_numpy(rng.integers(self.lines.shape[1] - unroll, size=size)[:, None] + np.arange(unroll + 1))
        windows = self.lines[rows[:, None], times].to(self._projection.device)
        if self._teacher:
            starts, white = windows[:, 0], torch.from_numpy(rng.normal(size=windows[:, 0].shape)).to(windows)
            windows[:, 0] = starts + _PROFILE_NOISE * starts.std(2, keepdim=True) * white
            with torch.no_grad(), holding(fold_all(self._teacher, form_for(windows.device), None, ())):
                for time in range(unroll):
                    windows[:, time + 1] = self._teacher(windows[:, time])
        return windows[:, 0], windows[:, 1:]

    @torch.no_grad()
    def project_weights(self) -> None:
        """Put the Fourier weights back on their series, which an optimiser that scales each entry's step leaves."""
        for weight in self._trained:
            weight.copy_((weight.flatten(2) @ self._projection).view_as(weight))

    def project_gradients(self) -> None:
        """Drop what would lead off the series, so that the projected step still descends."""
        for weight in self._trained:
            if weight.grad is not None:
                weight.grad = (weight.grad.flatten(2) @ self._projection).view_as(weight)

    def aimed_at(self, row: int) -> PlaneWaveFFNO:
        """`line_model` in the direction of this line. For an isotropic equation each line gets another."""
        if self._waves.directions is None:
            self.aim(row)
        else:
            self.line_model.aim(self._waves.directions[row])
        return self.line_model

    def rollouts(self) -> Iterator[tuple[PlaneWaveFFNO, Tensor]]:
        """Yield each line that chooses a checkpoint, (1, snapshots, channels, points), after its aimed model."""
        return ((self.aimed_at(row), self.lines[row : row + 1]) for row in self._rolled_out)


def _with_channels(lines: Tensor, given: Domain, line: Domain) -> Tensor:
    """The lines with the channels of `line`, in its order. Those that they lack are zero."""
    whole = lines.new_zeros(*lines.shape[:2], len(line.channels), lines.shape[3])
    whole[:, :, line.indices(given.channels)] = lines
    return whole


def _resampled(lines: Tensor, line: Domain, points: int) -> Tensor:
    """Interpolate (samples, snapshots, channels, any points) spectrally, between the cell centres of two grids."""
    if points == lines.shape[-1]:
        return lines
    size, padding = lines.shape[-1], BoundaryPadding(line, mirrors=True)
    old, new = (line.padded_shape([n])[0] for n in (size, points))
    kept = (min(old, new) + 1) // 2  # without the Nyquist mode, which has no phase
    k = torch.arange(kept, dtype=torch.float64)[:, None] * (2 * math.pi * size / old)  # per length of the line
    x_old, x_new = (torch.arange(old) + 0.5) / size, (torch.arange(points) + 0.5) / points
    weights = torch.where(k > 0, 2.0, 1.0) / old
    matrix = ((k * x_old).cos() * weights).T @ (k * x_new).cos() + ((k * x_old).sin() * weights).T @ (k * x_new).sin()
    snapshots = lines.flatten(0, 1)
    values = padding(snapshots - padding.ramp(snapshots)) @ matrix.to(lines)
    return (values + padding.ramp(values)).unflatten(0, lines.shape[:2])
