"""Applying a neural operator to data with another grid, time step or dimension than it was trained on.

A network has learned one map: over one time step, on one box, with one kind of boundary conditions. Unlike an equation,
it cannot be evaluated for another.
"""

import logging
import math
from collections.abc import Sequence

from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.data_info import DataInfo, quantity
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.building import build_method_model
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.method import Method

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # within which two lengths or two time steps are the same
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_OR_AN_EQUATION = "or fit an equation, which takes any (`prelowd fit`, or `discover`)."


def adapt_network(model: Operator, domain: Domain, info: DataInfo) -> Operator:
    """Return the model that takes one step of this data, for `Operator.adapted_to`.

    A time step that is a multiple of the model's is taken in that many steps. A 1D model is lifted by operator
    splitting, since weights that are merely copied to more axes are unstable until they are fine-tuned. That holds for
    transport and diffusion, and is refused where the training data shows a source.

    Raises:
        InputError: If the boundaries, the box or the time step are not the model's. The message has both values.
    """
    own = model.data_info or DataInfo()
    _check_boundaries(model.domain, domain)
    _check_box(model, own, domain, info)
    ratio = info.dt_ratio(own) or 1.0
    if not math.isclose(ratio, steps := max(1, round(ratio)), rel_tol=_TOLERANCE):
        assert info.dt
        assert own.dt
        raise InputError(
            f"The data has a time step of {quantity(info.dt, info.time_units)}, and the model takes whole steps of "
            f"{quantity(own.dt, own.time_units)}. Use a multiple of that (--time-stride, or --dt), {_OR_AN_EQUATION}"
        )
    model = _split_by_axis(model, domain) if domain.dims > model.domain.dims else model
    return model if steps == 1 else Repeated(model, steps)


class Repeated(Operator):
    """Several steps of a model as one."""

    kind = "repeated"

    def __init__(self, step: Operator, times: int) -> None:
        super().__init__(step.domain, {"times": times})
        self.step, self.times = step.without_offsets(), times

    def advance(self, x: Tensor) -> Tensor:
        for _ in range(self.times):
            x = self.step(x)
        return x

    def usual_values(self) -> tuple[Tensor, Tensor]:
        return self.step.usual_values()

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        return self.step.footprint(grid, on_kernels)

    def padded_shape(self, grid: Sequence[int]) -> tuple[int, ...]:
        return self.step.padded_shape(grid)


def _split_by_axis(model: Operator, domain: Domain) -> Operator:
    """Extend a 1D network to the dimension of `domain` by dimensional splitting, averaged over both sweep orders.

    Raises:
        InputError: If the network is not 1D, or if its equation has or may have a reaction or source term, which
            splitting would count once per axis.
    """
    is_plain_split = model.kind == "split" and not model.options["correction_width"]
    line = model.source if is_plain_split and model.source else model
    way_out = (
        f"Train a {domain.dims}D network on the 1D data with --dims {domain.dims} (`dims`), fine-tune this one on "
        f"{domain.dims}D samples, {_OR_AN_EQUATION}"
    )
    if line.domain.dims > 1:
        raise InputError(
            f"The data is {domain.dims}D, and the model is a {model.domain.dims}D network, which cannot be split along "
            f"axes. {way_out}"
        )
    if line.fields_with_sources is None and not is_plain_split:
        raise InputError(
            f"The data is {domain.dims}D, and the model is a 1D network. Applying it along each axis in turn would "
            f"count a reaction or a source {domain.dims} times, and its training data is not known to be free of one. "
            f"{way_out}"
        )
    if line.fields_with_sources:
        raise InputError(
            f"The data is {domain.dims}D, and the model is a 1D network. Its training data shows a reaction or a "
            f"source in {', '.join(line.fields_with_sources)}, which applying it along each axis in turn would count "
            f"{domain.dims} times. {way_out}"
        )
    log.info("The 1D network is applied along each of the %d axes in turn (operator splitting).", domain.dims)
    options = {"average_orders": True, "correction_width": 0}
    return build_method_model(Method.find("split"), domain, line.without_offsets(), options)


def _check_boundaries(own: Domain, domain: Domain) -> None:
    for axis, kind in enumerate(domain.boundaries):
        its, seen = (axis, {}) if axis < own.dims else (0, domain.components_along(axis))
        ours = {name: ends for at, name, *ends in own.fixed_values if at == its}
        theirs = {seen.get(name, name): ends for at, name, *ends in domain.fixed_values if at == axis}
        pairs = [
            (ours.get(name, (0, 0))[end], theirs.get(name, (0, 0))[end]) for name in own.channels for end in (0, 1)
        ]
        is_same = kind == own.boundaries[its] and all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs)
        if not is_same and own.boundaries[its] != "open":  # which assumes nothing
            raise InputError(
                f"Along {'xyz'[axis]} the data has the boundary {_in_words(kind, theirs)}, and the model was trained "
                f"with {_in_words(own.boundaries[its], ours)}. If the data has the model's, say so with --boundaries "
                f"(`boundaries`). Otherwise train on such data, {_OR_AN_EQUATION}"
            )


def _in_words(kind: str, values: dict[str, list[float]]) -> str:
    listed = "; ".join(f"{name} at {low:g} and {high:g}" for name, (low, high) in values.items())
    return f"`{kind}` ({listed})" if listed else f"`{kind}`"


def _check_box(model: Operator, own: DataInfo, domain: Domain, info: DataInfo) -> None:
    """Raise an InputError unless the data's box is as long as the model's along each axis where both are known.

    A network with convolution stencils must also have its own number of cells. `own` describes the model's training
    data, and `domain` and `info` the new data.
    """
    has_stencil = any(isinstance(one, _CONVOLUTIONS) and max(one.kernel_size) > 1 for one in model.modules())
    for axis, ratio in enumerate(info.spacing_ratios(own, domain.dims)):
        (ours, our_units), (theirs, their_units) = own.spacing_of(axis), info.spacing_of(axis)
        if ratio is None or ours is None or theirs is None or not model.domain.grid:
            continue
        cells, our_cells = domain.grid[axis], model.domain.grid[axis if axis < model.domain.dims else 0]
        if not math.isclose(ratio * cells, our_cells, rel_tol=_TOLERANCE):
            raise InputError(
                f"Along {'xyz'[axis]} the data's box is {quantity(cells * theirs, their_units)} long, and the model's "
                f"{quantity(our_cells * ours, our_units)}. A neural operator takes another resolution only of its own "
                f"box. Train on this one, {_OR_AN_EQUATION}"
            )
        if has_stencil and cells != our_cells:
            raise InputError(
                f"Along {'xyz'[axis]} the data's spacing is {quantity(theirs, their_units)}, and the model's "
                f"{quantity(ours, our_units)}. Its convolutions count cells, so it takes no other resolution. Bring "
                f"the data to {our_cells} cells, {_OR_AN_EQUATION}"
            )
