"""Which boundary conditions a field obeys along one axis, judged from its values.

Each condition says how the field goes on beyond an edge: it wraps around, or is mirrored, evenly or oddly. Under the
right one the continued field is as predictable across the edge as it is inside. So a linear predictor is fitted to the
interior (forward-backward least squares; Marple, 1980) and run across the edge. Its squared error there, beyond the
largest that occurs inside, is the condition's *misfit*. The unit of misfit is the error that a mirror causes at an
arbitrary interior point. So 0 is a condition that holds and 1 is one that holds no better at the edge than anywhere,
whatever the resolution, the amplitude and the noise.

A source term curves a field at a fixed value, which its odd mirror image does not continue. So that image gets a
parabola added, the same for all lines, which is fitted by least squares.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Values = NDArray[np.float64]

FEWEST_POINTS = 8
# A condition fits up to this misfit. A wall leaves at most half the usual slope. The others leave no jump, which is to
# say nothing worse than a kink. They need not be smooth: advection curves a field at a fixed value.
TOLERANCE = {"periodic": 1.0, "wall": 0.25, "fixed": 1.0, "open": 0.0}
_LONGEST_PREDICTOR = 32
_PRECISION = 1e-3  # of a typical difference between neighbours, below which nothing is predicted


@dataclass(frozen=True)
class Boundary:
    """The condition at both ends of an axis.

    Attributes:
        kind: "periodic", "wall", "fixed" or "open".
        on_nodes: Whether the first and last points lie on the boundary, and not half a cell inside. If the axis is
            periodic, the last point then repeats the first.
        values: Of a fixed boundary, (low end, high end) for each field. None asks for those that fit best.
        omits_ends: Of a fixed boundary, whether the first and last points lie a whole cell inside, as the unknowns of
            finite differences do.
    """

    kind: str
    on_nodes: bool = False
    values: tuple[tuple[float, float], ...] | None = None
    omits_ends: bool = False

    @property
    def shared_points(self) -> int:
        """How many points a line shares with its mirror image: 1 on nodes, 0 on cells, and -1 if one lies between."""
        return self.on_nodes - self.omits_ends


class UnclearBoundary(Exception):
    """The data does not settle its boundaries. The message says why."""


def infer_boundary(
    test: "BoundaryTest", prior: Boundary | None, on_nodes: bool, is_one_snapshot: bool
) -> tuple[Boundary, str]:
    """Choose the condition with the least misfit. Ties go to `prior`, then to periodic, wall and fixed in that order.

    Args:
        test: Measures the misfits on the data.
        prior: What a model or related data has.
        on_nodes: Whether the coordinates suggest that a wall passes through the outermost points.
        is_one_snapshot: A start need not obey its boundaries, so the prior then stands unless it plainly fails and
            just one other condition fits.

    Returns:
        The boundary, and the reason in a few words.

    Raises:
        UnclearBoundary: If the data neither confirms nor rules out a condition.
    """
    # Any values fit a single line, so only zero is tried there.
    values = ((0.0, 0.0),) * test.fields if test.lines == 1 else None
    usual = [Boundary("periodic"), Boundary("wall", on_nodes), Boundary("fixed", on_nodes, values)]
    first = [replace(prior, on_nodes=on_nodes and prior.kind != "periodic")] if prior else []
    if prior and prior.kind == "open":
        if is_one_snapshot:
            return prior, "as the model's"
        first = []
    fits = [test.fit(candidate) for candidate in (*first, *usual)]
    within_tolerance = [(boundary, max(each)) for boundary, each in fits if max(each) <= TOLERANCE[boundary.kind]]
    fitting = [one for one in within_tolerance if is_one_snapshot or not test.leaves_a_jump(one[0])]
    least = min((misfit for _, misfit in fitting), default=0.0)
    tied = [boundary for boundary, misfit in fitting if misfit <= least + test.tolerance]
    # Ends that are held at one value meet, and may have like slopes by chance. That this value is zero is no chance.
    if [boundary.kind for boundary in tied[-2:]] == ["periodic", "fixed"] and tied[0].kind == "periodic":
        tied = tied[-1:] if test.is_smoother(tied[-1], tied[0], 3 * bool(np.any(tied[-1].values or 0))) else tied
    others = ", ".join(dict.fromkeys(boundary.kind for boundary in tied[1:] if boundary.kind != tied[0].kind))
    if is_one_snapshot and first:
        if max(fits[0][1]) <= TOLERANCE["wall"] or (tied and tied[0] is fits[0][0]):
            return fits[0][0], "as the model's, which the start fits"
        if others or not tied:
            raise UnclearBoundary(
                f"it does not fit the model's `{first[0].kind}`, and one snapshot cannot show another"
            )
    if tied:
        return tied[0], f"decided from the data, which fits {others} as well" if others else "decided from the data"
    if within_tolerance:
        return Boundary("open"), "decided from the data, which any other condition would make jump at the ends"
    (_, at_wall), (_, at_fixed) = fits[-2:]
    if all(a <= TOLERANCE["wall"] or b <= TOLERANCE["fixed"] for a, b in zip(at_wall, at_fixed, strict=True)):
        raise UnclearBoundary(
            "some fields are mirrored there and others are held fixed. At a wall that is so of a vector's normal "
            "component: if it is one, name it with --vectors (`vectors`)"
        )
    if max(at_wall) <= 2 * TOLERANCE["wall"]:
        raise UnclearBoundary("the ends do not meet and are not fixed, and they are only roughly as flat as at a wall")
    return Boundary("open"), "decided from the data, which is neither periodic, nor mirrored, nor fixed at the ends"


class BoundaryTest:
    """Measures the misfit of boundary conditions to some fields.

    Args:
        lines: Values along the axis, evenly spaced: (fields, lines, points), with at least `FEWEST_POINTS`.
        normal: For each field, whether it is a vector's component along the axis, and so is odd at a wall.
        suggests_interior_nodes: Whether the coordinates begin a whole cell from zero.
    """

    def __init__(self, lines: Values, normal: Sequence[bool], suggests_interior_nodes: bool) -> None:
        self._suggests_interior_nodes = suggests_interior_nodes
        self._normal, self._lines = normal, lines
        self.fields, self.lines = lines.shape[:2]

    @functools.cached_property
    def _fields(self) -> list["_Field"]:
        return [_Field(one) for one in self._lines]

    def fit(self, boundary: Boundary) -> tuple[Boundary, list[float]]:
        """Complete a boundary from the data.

        Args:
            boundary: Its `on_nodes` is kept unless the data speaks against it.

        Returns:
            The boundary with its centring and its fixed values, and the misfit of each field.
        """
        if boundary.kind == "open":
            return boundary, [0.0] * self.fields
        given, other = (self._with_values(replace(boundary, on_nodes=boundary.on_nodes != flip)) for flip in (0, 1))
        best = other if self.is_smoother(other, given) else given
        if boundary.kind == "fixed":
            inner = self._with_values(replace(boundary, on_nodes=False, omits_ends=True))
            # A boundary layer thinner than a cell also looks smoother with a further point, without fitting then.
            is_plausible = self._suggests_interior_nodes or self._unexplained(self._errors(inner)) <= TOLERANCE["wall"]
            best = inner if is_plausible and self.is_smoother(inner, best) else best
        errors = zip(self._fields, self._errors(best), self._signs(best), strict=True)
        return best, [field.misfit(own, sign) for field, own, sign in errors]

    def leaves_a_jump(self, boundary: Boundary) -> bool:
        """Whether a field would jump at an edge for good. Moving shocks inside hide that from its misfit."""
        values = boundary.values or [(0.0, 0.0)] * len(self._fields)
        each = zip(self._fields, self._signs(boundary), values, strict=True)
        return any(field.jumps(sign, ends) for field, sign, ends in each)

    def is_smoother(self, other: Boundary, given: Boundary, deviations: float = 3) -> bool:
        """Decide by a paired test over the lines whether the field is smoother across `other` than across `given`.

        The mean log ratio of their errors must exceed `deviations` standard errors, and the error that `other` removes
        must exceed the one that it leaves unexplained.
        """
        errors = self._errors(other)
        each = list(zip(self._fields, self._errors(given), errors, strict=True))
        gain = sum((ours - theirs).mean() / field.kink for field, ours, theirs in each)
        ratios = np.mean([np.log(ours.sum(0) / theirs.sum(0)) for _, ours, theirs in each], axis=0)
        spread = ratios.std() if self.lines >= FEWEST_POINTS else self._fields[0].scatter * math.sqrt(self.lines) / 3
        is_significant = ratios.mean() > deviations * spread / math.sqrt(self.lines)
        return bool(is_significant and gain > max(self._unexplained(errors), _PRECISION**2))

    def _unexplained(self, errors: Sequence[Values]) -> float:
        """How far a boundary's errors exceed the interior's, in units of a mirror's, summed over the fields."""
        each = zip(self._fields, errors, strict=True)
        return float(sum(max(0.0, own.mean() - field.bound) / field.kink for field, own in each))

    @property
    def tolerance(self) -> float:
        """The tolerance below which two misfits count as equal.

        It is 0.002 plus 0.2 times the largest ratio, over the fields, of the interior's prediction error to a mirror's.
        """
        return 0.002 + 0.2 * max((field.usual / field.kink for field in self._fields if field.varies), default=0.0)

    def _signs(self, boundary: Boundary) -> list[int]:
        """Each field's parity at this boundary: 1 if even, -1 if odd, and 0 if it is periodic."""
        return [{"periodic": 0, "wall": -1 if odd else 1, "fixed": -1}[boundary.kind] for odd in self._normal]

    def _with_values(self, boundary: Boundary) -> Boundary:
        if boundary.kind != "fixed" or boundary.values is not None:
            return boundary
        return replace(boundary, values=tuple(field.fixed_values(boundary.shared_points) for field in self._fields))

    def _errors(self, boundary: Boundary) -> list[Values]:
        each = zip(self._fields, self._signs(boundary), boundary.values or [None] * self.fields, strict=True)
        return [field.errors(sign, boundary.shared_points, ends) for field, sign, ends in each]


class _Field:
    """One field's lines, (lines, points), and their predictor. Errors are sums of squares over its length.

    Attributes:
        usual: The mean error in the interior.
        bound: The most that an edge may have: as far above the interior's largest as that is above the mean.
        scatter: Three standard deviations of such an error in white noise, relative to its mean.
        kink: The mean error across a mirror in the interior.
    """

    def __init__(self, lines: Values) -> None:
        (count, points), self.varies = lines.shape, bool(np.diff(lines).any())
        self._order = order = max(2, min(points // 4, _LONGEST_PREDICTOR, count * points // 8))
        self._gains: dict[tuple[int, int], float] = {}
        self._outwards = lines[:, ::-1], lines  # towards the low edge, and the high one
        # Differences are predicted, so that a constant matters nowhere.
        windows = sliding_window_view(np.diff(lines), order + 1, axis=1).reshape(-1, order + 1)
        gram = windows.T @ windows
        gram = (gram + gram[::-1, ::-1]) / (2 * np.trace(gram) / len(gram) or 1.0) + _PRECISION**2 * np.eye(len(gram))
        weights = np.append(-np.linalg.solve(gram[:-1, :-1], gram[:-1, -1]), 1.0)
        self._filters = sliding_window_view(np.pad(weights, order - 1), 2 * order)[::-1].T.copy()  # (2 order, order)
        rounding = np.finfo(np.float32).eps ** 2 * np.square(lines).mean() + 1e-300
        self._floor = order * (_PRECISION**2 * np.square(np.diff(lines)).mean() + rounding)
        by_point = np.array(
            [np.square(windows @ one).reshape(count, -1).mean(0) for one in (weights[::-1].copy(), weights)]
        )
        inside = sliding_window_view(by_point, order, axis=1).sum(2) + self._floor
        self.usual, self.scatter = inside.mean(), 3 * math.sqrt(2 / (order * count))
        self.bound = inside.max() * max(inside.max() / self.usual, 1 + self.scatter)
        cuts = np.unique(np.linspace(order + 2, points - 1, 8).astype(int))
        mirror = self._across(np.eye(order + 1), 1, 0)  # from the last points of a line to its errors
        errors = [one[:, cut - order - 1 : cut].copy() @ mirror for one in self._outwards for cut in cuts]
        self.kink = float(np.mean([np.vdot(one, one) for one in errors]) / count / self._gain(1, 0) + self._floor)

    def _residuals(self, lines: Values) -> Values:
        """From (lines, 2 order + 1) to the errors in predicting the last `order` of those points."""
        return np.diff(lines) @ self._filters

    def _across(self, lines: Values, sign: int, shared: int, value: float | None = None) -> Values:
        """The errors in predicting the points beyond the last, (lines, order). `value` is that of a fixed end."""
        level = value or 0.0
        if shared < 0:
            return self._across(np.pad(lines, ((0, 0), (0, 1)), constant_values=level), sign, 1, value)
        beyond = slice(shared, shared + self._order)
        ghosts = sign * (lines[:, ::-1][:, beyond] - level) + level if sign else lines[:, beyond]
        errors = self._residuals(np.concatenate([lines[:, -self._order - 1 :], ghosts], axis=1))
        if value is None:
            return errors
        distances = np.arange(self._order) + (1 + shared) / 2
        (parabola,) = self._residuals(np.pad(distances**2, (self._order + 1, 0))[None])
        return errors - parabola * (errors.mean(0) @ parabola) / (parabola @ parabola)

    def _error(self, lines: Values, sign: int, shared: int = 0, value: float | None = None) -> Values:
        """The squared prediction error across the last point of each line, (lines,)."""
        return np.square(self._across(lines, sign, shared, value)).sum(1) / self._gain(sign, shared) + self._floor

    def _gain(self, sign: int, shared: int) -> float:
        """The predictor's gain for white noise, which is correlated with its mirror image, over that without one."""
        if (sign, shared) not in self._gains:
            impulses = np.eye(2 * self._order + 2)
            ours, periodic = (np.square(self._across(impulses, *way)).sum() for way in ((sign, shared), (0, 0)))
            self._gains[sign, shared] = ours / periodic
        return self._gains[sign, shared]

    def errors(self, sign: int, shared: int, values: Sequence[float] | None = None) -> Values:
        """The squared prediction error of each line at the low and the high end, (2, lines).

        Args:
            sign: 1 for an even mirror image, -1 for an odd one, and 0 for a periodic continuation.
            shared: As `Boundary.shared_points`.
            values: The Dirichlet values at the two ends, if they are fixed.
        """
        ends = zip(self._outwards, values or (None, None), strict=True)
        return np.array([self._error(one, sign, shared, end) for one, end in ends])

    def jumps(self, sign: int, values: Sequence[float]) -> bool:
        """Whether the step to the first ghost value is larger, in the mean square, than any step inside, and five times
        as large as the step before it. The arguments are those of `errors`."""
        for lines, value in zip(self._outwards, values, strict=True):
            ghost = sign * (lines[:, -1] - value) + value if sign else lines[:, 0]
            inside = np.square(np.diff(lines)).mean(0)
            if np.square(ghost - lines[:, -1]).mean() > max(inside.max(), 25 * inside[-1]) + self._floor:
                return True
        return False

    def misfit(self, errors: Values, sign: int) -> float:
        """Turn the result of `errors` into the misfit of the worse end, as the module's docstring defines it."""
        # In a boundary layer the edge is steeper than the interior, and sets its own unit.
        unit = self.kink if sign == 1 else np.maximum(self.kink, self.errors(1, 0).mean(1))
        return max(
            0.0, float(np.max((errors.mean(1) - self.bound) / np.maximum(unit - self.usual, self.scatter * self.usual)))
        )

    def fixed_values(self, shared: int) -> tuple[float, float]:
        """For each edge, the value with the fewest digits among those that fit about equally well."""
        slope, found = self._across(np.zeros((1, self._order + 2)), -1, shared, 1.0)[0], []
        for lines in self._outwards:
            best = (
                lines[:, -1].mean()
                if shared > 0
                else -self._across(lines, -1, shared, 0.0).mean(0) @ slope / (slope @ slope)
            )
            error = self._error(lines, -1, shared, best).mean()
            room = math.sqrt(max(self.scatter * error, error - self.usual) / (slope @ slope))
            roundings = (0.0, *(float(f"{best:.{digits}g}") for digits in range(1, 18)))
            found.append(next(value for value in roundings if abs(value - best) <= room))
        return found[0], found[1]
