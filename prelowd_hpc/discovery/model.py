"""The equation as a model, which integrates it from one snapshot to the next."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prelowd_hpc.discovery.equation import Discretization, Equation
from prelowd_hpc.discovery.finite_differences import finite_differences
from prelowd_hpc.discovery.flux import BalanceLaw, is_balance_law
from prelowd_hpc.discovery.fused import FusedRightHandSide, is_fusable
from prelowd_hpc.discovery.lift import LIFTS, lifted
from prelowd_hpc.discovery.right_hand_side import Calculus, RightHandSide
from prelowd_hpc.discovery.stepping import ControlledETDRK
from prelowd_hpc.discovery.terms import Variable, expanded
from prelowd_hpc.errors import InputError
from prelowd_hpc.kernels import is_plain
from prelowd_hpc.kernels.compiler import may_compile
from prelowd_hpc.numerics.boundaries import BoundaryPadding, per_channel
from prelowd_hpc.numerics.data_info import DataInfo, quantity
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.etdrk import etdrk_stepper
from prelowd_hpc.numerics.spectral import SpectralGrid
from prelowd_hpc.operators.fast_paths import Foldable, autocast
from prelowd_hpc.operators.model_files import set_training_data, training_data
from prelowd_hpc.operators.operator import Operator

log = logging.getLogger(__name__)

_STABILITY_LIMIT = 2.5  # of step times rate, for fourth-order Runge-Kutta
_VALUES_PER_CHANNEL = 24  # held at once by a step


class EquationModel(Operator, Foldable):
    """Advances (batch, channels, *grid) by `dt`, in substeps of ETDRK4, or by finite volumes if the equation says so.

    Args:
        equation: What is solved, on its own domain.
        spacing: The cell width along each axis, in the equation's unit of length.
        dt: The time between snapshots, in its unit of time.
        substeps: By default as many as stability and accuracy need on the data. A forecast halves them where it must.

    Attributes:
        gains: A factor on each coefficient, 1 at first. Gradients with respect to the coefficients arrive here.
    """

    kind = "rate"

    def __init__(self, equation: Equation, spacing: Sequence[float], dt: float, substeps: int | None = None) -> None:
        if equation.scheme != "spectral" and not is_balance_law(equation):  # as after adding a diffusion to it
            equation = dataclasses.replace(equation, scheme="spectral")
        self._law = None if equation.scheme == "spectral" else BalanceLaw(equation, spacing, dt)
        self.spacing, self.dt = tuple(map(float, spacing)), float(dt)
        self.substeps = substeps or needed_substeps(equation, self.spacing, dt)
        options = {"equation": equation.to_dict(), "spacing": list(self.spacing), "dt": self.dt}
        super().__init__(equation.domain, options | {"substeps": self.substeps})
        self._equation, self._padding = equation, BoundaryPadding(equation.domain, mirrors=True)
        self.gains = nn.Parameter(torch.ones(len(equation.estimates)))

    def equation(self) -> Equation:
        """The equation that it solves. It prints as text, and renders in a notebook."""
        estimates = [one.times(gain) for one, gain in zip(self._equation.estimates, self.gains.tolist(), strict=True)]
        return dataclasses.replace(self._equation, estimates=tuple(estimates))

    def with_coefficient(self, term: str, value: float, field: str | None = None) -> "EquationModel":
        """A model of the same equation with one coefficient changed. See `Equation.with_coefficient`."""
        before, after = self.equation(), self.equation().with_coefficient(term, value, field)
        growth = max(
            abs(new / old) if old else 1.0 for old, new in zip(before.coefficients, after.coefficients, strict=True)
        )
        after = dataclasses.replace(after, max_step=after.max_step and after.max_step / min(max(growth, 1), 16))
        return self._like(after, self.spacing, self.dt)

    def with_lift(self, lift: str) -> "EquationModel":
        """A model of the same equation that is lifted in another way.

        Args:
            lift: "isotropic", where u_xxxx becomes the biharmonic operator, or "axes", where it becomes
                u_xxxx + u_yyyy.
        """
        if lift not in LIFTS:
            raise InputError(f"lift must be {' or '.join(map(repr, LIFTS))}, not {lift!r}.")
        return self._like(dataclasses.replace(self.equation(), lift=lift), self.spacing, self.dt)

    def with_scheme(self, scheme: str) -> "EquationModel":
        """A model of the same equation that is solved in another way.

        Args:
            scheme: "finite-volume", as for shocks that will form from smooth data, or "spectral".
        """
        if scheme not in ("spectral", "finite-volume"):
            raise InputError(f"scheme must be 'spectral' or 'finite-volume', not {scheme!r}.")
        equation = dataclasses.replace(self.equation(), scheme=scheme)
        if scheme == "finite-volume":
            if not is_balance_law(equation):
                raise InputError(
                    "Finite volumes solve u_t + div f(u) = s(u), with f and s functions of the evolving fields. Keep "
                    f"the spectral scheme for {'; '.join(equation.lines())}."
                )
            equation = dataclasses.replace(equation, discretization=Discretization())
        return self._like(equation, self.spacing, self.dt)

    def with_tolerance(self, tolerance: float) -> "EquationModel":
        """A model of the same equation that is solved more exactly, or faster.

        Args:
            tolerance: The estimated error that a step may make, as a share of its change. It sets the time steps, and
                where stencils stand in for spectral derivatives. Finite volumes do not use it.
        """
        if not (isinstance(tolerance, int | float | np.number) and 0 < tolerance < 1):
            raise InputError(f"tolerance is {tolerance!r}. Give a share of a step's change between 0 and 1, as 1e-3.")
        equation = self.equation()
        # The error falls with the fourth power of the step. A longer step is bolder, as it is halved if it fails.
        ratio = tolerance / equation.step_tolerance
        longest = equation.max_step and equation.max_step * ratio ** (0.5 if ratio > 1 else 0.25)
        equation = dataclasses.replace(equation, tolerance=float(tolerance), max_step=longest)
        return self._like(equation, self.spacing, self.dt)

    def spacing_at(self, ratios: Sequence[float]) -> list[float]:
        """The spacing that is these multiples of its own. Axes that it lacks count as copies of its first."""
        return [ratio * self.spacing[axis if axis < len(self.spacing) else 0] for axis, ratio in enumerate(ratios)]

    def adapted_to(self, domain: Domain, info: DataInfo) -> Operator:
        model = super().adapted_to(domain, info)
        assert isinstance(model, EquationModel)
        equation = model.equation().placed(info.origin, model.spacing)
        if equation.origin == self._equation.origin or not any(part.coordinates for part in equation.parts):
            return model
        return model._like(equation, model.spacing, model.dt)

    def _adapted(self, domain: Domain, spacings: Sequence[float], time: float) -> "EquationModel":
        own = self.domain
        if {*spacings, time} == {1.0} and dataclasses.replace(domain, grid=own.grid) == own:
            return self
        equation = lifted(self.equation(), domain).coarsened(min(spacings))
        for note in equation.notes[len(self._equation.notes) :]:
            log.info("%s", note)
        return self._like(equation, self.spacing_at(spacings), self.dt * time)

    def _like(self, equation: Equation, spacing: Sequence[float], dt: float) -> "EquationModel":
        model = EquationModel(equation, spacing, dt).to(self.gains).requires_grad_(self.gains.requires_grad)
        model.data_info, model.adds_offsets = self.data_info, self.adds_offsets
        set_training_data(model, training_data(self))
        return model.train(self.training)

    def summary(self) -> list[str]:
        """What the model takes, and then its equation with the uncertainties and the diagnosis."""
        info = self.data_info or DataInfo()
        step = f", in steps of {quantity(info.dt, info.time_units)}" if info.dt else ""
        return [
            f"PDE in {self.domain.dims}D{step}",
            *super().summary()[1:],
            "",
            *self.equation().summary().splitlines(),
        ]

    def forward(self, u: Tensor) -> Tensor:
        self.check_input(u)
        if u.shape[0] == 0:
            return self.forward_of_empty_batch(u)
        with autocast(u.device, None):
            return self.advance(u)

    def advance(self, x: Tensor) -> Tensor:
        held = self.held if self.held is not None and not torch.is_grad_enabled() else {}
        key = tuple(x.shape) if held is self.held else None
        if key not in held:
            held[key] = self._solver(x)
        state: Tensor = held[key](x)
        return torch.where(per_channel(self.carried, x), x, state) if self.has_inputs else state

    def _solver(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """Gradients, exports and GPUs take fixed substeps in torch. All else is under error control."""
        needs_gradient = torch.is_grad_enabled() and (like.requires_grad or self.gains.requires_grad)
        if self._law:
            return self._law.solver(like, self.gains, compiles=not needs_gradient)
        is_controlled = not needs_gradient and is_plain(like) and "open" not in self.domain.boundaries
        compiles = is_controlled and self.domain.dims > 1 and may_compile(like)  # lines cost less than compiling does
        fuses = compiles and is_fusable(self._equation, like.shape[2:])
        ready: list[Callable[[Tensor], Tensor]] = []  # made when it is first needed

        def spectral(u: Tensor) -> Tensor:
            if not ready:
                ready.append(self._spectral_solver(u, is_controlled, fuses))
            return ready[0](u)

        stencils = compiles and finite_differences(self.equation(), self.spacing, self.dt, self.substeps, like, fuses)
        return functools.partial(stencils.advance, fallback=spectral) if stencils else spectral

    def _spectral_solver(self, like: Tensor, is_controlled: bool, fuses: bool) -> Callable[[Tensor], Tensor]:
        if fuses and (solver := self.right_hand_side(like, halved=0).compiled_solver(self.dt, self.substeps)):
            return solver
        side = self.right_hand_side(like)
        if is_controlled and not side.is_linear:
            integrate: Callable[[Tensor], Tensor] = ControlledETDRK(side, self.dt, self.substeps)
        else:
            integrate = integrator(side, side.nonlinear, self.dt, self.substeps)
        return lambda u: side.grid.state(integrate(initial_modes(side, u)))

    def right_hand_side(self, u: Tensor, halved: int = -1) -> FusedRightHandSide:
        """For fields like `u`, with the real transform along the axis `halved`."""
        coefficients = u.new_tensor(self._equation.coefficients, dtype=torch.float64) * self.gains
        calculus = Calculus(self._equation, SpectralGrid(self._padding, u, halved), self.spacing)
        return FusedRightHandSide(calculus, self._equation.terms, coefficients, u)

    def rate(self, u: Tensor) -> Tensor:
        """du/dt, shaped like `u`."""
        side = self.right_hand_side(u)
        modes = initial_modes(side, u)
        return side.grid.values(side.linear.to(modes.dtype) * modes + side.nonlinear(modes))

    def can_fold(self) -> bool:
        """With parameters, a step's factors differ from sample to sample."""
        return not self.domain.parameters

    def fold(self, *_: object) -> dict[torch.Size, Any]:
        """A place for the solver of each shape, which takes as long to set up as a few substeps take to run."""
        return {}

    def usual_values(self) -> tuple[Tensor, Tensor]:
        ranges = [self._equation.ranges.get(name, (-1.0, 1.0)) for name in self.domain.channels]
        low, high = torch.tensor(ranges).T
        return (low + high) / 2, (high - low) / 8

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        values = _VALUES_PER_CHANNEL * len(self.domain.channels) + len(self._equation.estimates)
        return values * math.prod(self.padded_shape(grid))

    def padded_shape(self, grid: Sequence[int]) -> tuple[int, ...]:
        return self.domain.padded_shape(grid)

    @property
    def arguments(self) -> dict[str, Any]:
        sizes = {"dims": self.domain.dims, "channels": len(self.domain.channels)}
        return sizes | {"equation": self._equation.lines(), "substeps": self.substeps}


def initial_modes(side: RightHandSide, u: Tensor) -> Tensor:
    """The Fourier coefficients of (batch, channels, *grid) less its ramp, with incompressible vectors projected."""
    modes = side.grid.modes(u - side.grid.ramp)
    return side.projected(modes.unbind(1)) if side.calculus.equation.solenoidal else modes


def integrator(
    side: RightHandSide, nonlinear: Callable[[Tensor], Tensor], dt: float, substeps: int
) -> Callable[[Tensor], Tensor]:
    """From the modes at one time to those `dt` later. A linear equation takes one exact step."""
    grid, is_open = side.grid, "open" in side.domain.boundaries
    if side.is_linear and nonlinear == side.nonlinear and not is_open:
        propagator = (dt * side.linear).exp().to(grid.complex)
        return lambda modes: propagator * modes
    step = etdrk_stepper(side.linear, nonlinear, 4, dt / substeps, torch, lambda weight: weight.to(grid.complex))

    def integrate(modes: Tensor) -> Tensor:
        for count in range(substeps):
            # What has left through an open boundary must not come back in at the other end.
            modes = step(grid.modes(grid.values(modes)) if is_open and count else modes)
        return modes

    return integrate


def needed_substeps(equation: Equation, spacing: Sequence[float], dt: float) -> int:
    """As many as keep the explicit terms stable, and each substep within the equation's `max_step`."""
    accurate = dt / equation.max_step if equation.max_step else 1
    return max(math.ceil(max(accurate, dt * explicit_rate(equation, spacing) / _STABILITY_LIMIT) - 1e-9), 1)


def explicit_rate(equation: Equation, spacing: Sequence[float]) -> float:
    """A bound on how fast the explicit derivative terms change any wave, less the damping that ETDRK takes exactly.

    It is the spectral radius of their Jacobian's symbol, with all coefficients frozen at the data's largest values.
    """
    domain = equation.domain
    k = np.linspace(0, math.pi, 17)[:, None] / np.array(spacing)  # waves along the diagonal
    explicit, damping = np.zeros((len(k), *[len(domain.channels)] * 2)), np.zeros((len(k), len(domain.channels)))
    resolved = k[:, 0] * spacing[0] <= math.pi * equation.discretization.dealias + 0.2

    def size(variable: Variable, power: int) -> float:
        if variable.arguments or not power:
            return 1.0
        ends = [abs(end) for name in domain.vector_of(variable.name) for end in equation.ranges.get(name, ())]
        value = (max(ends, default=0.0) if power > 0 else min(ends)) or 1e-300
        return float((value * equation.wavenumber ** (len(variable.derivative) - 2 * variable.potential)) ** power)

    def bound(powers: dict[Variable, int]) -> float:
        """Of a product. A quotient such as m / rho is far smaller than the largest m over the least rho."""
        value = 1.0
        for below, above in itertools.permutations(powers, 2):
            known = equation.quotients.get(below.name, {})
            quotients = [known[name] for name in domain.vector_of(above.name) if name in known]
            if quotients and not above.derivative and (count := min(-powers[below], powers[above])) > 0:
                value *= max(quotients) ** count
                powers = powers | {below: powers[below] + count, above: powers[above] - count}
        return value * math.prod(size(*factor) for factor in powers.items())

    for term, coefficient, *_ in equation.estimates:
        for part in (part for part in term.parts if part.axes):
            row, weight = domain.channels.index(part.field), coefficient * part.weight
            fields = [(one, power) for one, power in part.monomial if one.name not in domain.parameters]
            is_exact = domain.is_periodic or len(part.derivative) % 2 == 0
            if fields == [(Variable(part.field), 1)] and is_exact:
                symbol = weight * np.prod(1j * k[:, list(part.derivative)], 1)
                damping[:, row] -= symbol.real * (part.degree == 1)
                continue
            for one in expanded(part, domain.parameters) if any(v.arguments for v, _ in fields) else (part,):
                for variable, power in one.monomial:
                    if variable.name in domain.predicted and not (variable.arguments or variable.potential):
                        slope = abs(power) * bound({v: n - (v == variable) for v, n in one.monomial})
                        waves = np.prod(k[:, [*one.derivative, *variable.derivative]], 1)
                        waves = waves * (resolved if len(fields) > 1 or part.degree > 1 else 1)
                        column = domain.channels.index(variable.name)
                        explicit[:, row, column] += abs(coefficient * one.weight) * slope * waves
    matrices = explicit - np.maximum(damping, 0)[:, None] * np.eye(len(domain.channels))
    return float(np.linalg.eigvals(matrices).real.max())
