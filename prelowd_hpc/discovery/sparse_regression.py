"""One rule for sparsity: minimise log(residual) plus a price for each term.

The search is stepwise regression (Efroymson, 1960) on the Gram matrix: forward selection, backward elimination, and
exchanges of one term for another. It copes with libraries whose columns depend on each other.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

Array = NDArray[np.float64]

RESOLUTION = 1e-3  # of the rate of change. A smaller residual, as from a solver's truncation error, buys no term
PRICE = 0.1  # a term must lower a systematic residual by a tenth
_SIGNIFICANCE = 6.5  # and stand out of a random one by this many standard errors, as the best of many candidates

_MOST_TERMS = 48  # at which forward selection turns back
_INDEPENDENT = 1e-11  # the least share of a column's square that the chosen columns must leave
_RIDGE = 1e-9  # on the columns that are always kept
_RESAMPLES, _BLOCKS = 40, 16


def price_of_a_term(rows: float, systematic: float = 1.0) -> float:
    """The penalty for each term in the cost log(residual) + sum of penalties, as in an information criterion.

    Args:
        rows: The number of independent rows.
        systematic: The fraction of the residual that is not noise.
    """
    return PRICE * systematic + _SIGNIFICANCE**2 / 2 / max(rows, 100)


class Regression:
    """The problem `columns @ coefficients = target`, for few nonzero coefficients.

    Args:
        columns: (rows, terms). Neighbouring rows may be correlated.
        target: (rows,).
        prices: What each term must gain in log(residual). Terms without a price are always kept, under a ridge.
        floor: The norm of a residual that is as good as none. By default `RESOLUTION` of the target's.
    """

    def __init__(self, columns: Array, target: Array, prices: Array, floor: float | None = None) -> None:
        self.prices, self._size = prices, float(np.linalg.norm(target)) or 1.0
        self._norms = np.linalg.norm(columns, axis=0)
        self._norms[self._norms == 0] = 1
        self._columns, self._target = columns / self._norms, target / self._size
        self._floor = self._resolution = RESOLUTION if floor is None else floor / self._size
        self._kept = np.flatnonzero(prices == 0).tolist()
        both = np.column_stack([self._columns, self._target])
        self._plain = both.T @ both + np.diag([*np.where(prices == 0, _RIDGE, 1e-14), 0])
        self._barred: list[int] = []
        self._use(self._plain)

    def coefficients(self, support: Sequence[int]) -> Array:
        """The least-squares coefficients, (len(support),), of the terms whose indices are `support`."""
        return np.asarray(self._solve(support)[0] * self._size / self._norms[list(support)])

    def residual(self, support: Sequence[int], coefficients: Sequence[float] | None = None) -> float:
        """The relative residual |target - fit| / |target|, with the least-squares coefficients or with those given."""
        at = list(support)
        solution = self._solve(at)[0] if coefficients is None else self._norms[at] / self._size * coefficients
        return float(np.linalg.norm(self._target - self._columns[:, at] @ solution))

    def noise_residual(self, support: Sequence[int], noise: Array) -> float:
        """The part of `residual` that noise accounts for. `noise` is as in `allow_for_noise`."""
        weights = np.append(self.coefficients(support), -1)
        return math.sqrt(max(weights @ noise[np.ix_(*[[*support, -1]] * 2)] @ weights, 0)) / self._size

    def cost(self, support: Sequence[int]) -> float:
        """What `select` minimises: the log of the relative residual, with its floor, plus the terms' prices."""
        return float(self._misfit(self._solve(support)[1]) + self.prices[list(support)].sum())

    def select(self, start: Sequence[int] = ()) -> list[int]:
        """The support of least cost that the search finds. It is at least as good as `start`."""
        forward = self._forward()
        starts = [min(forward, key=self.cost), min(self._backward(forward[-1]), key=self.cost)]
        found = [self._improved(support) for support in [*starts, *([sorted({*start, *self._kept})] * bool(start))]]
        return sorted(min(found, key=self.cost))

    def ranking(self) -> list[int]:
        """Terms in the order in which they would be added, as far as forward selection goes."""
        path = self._backward(self._forward()[-1])
        return list(dict.fromkeys(term for support in reversed(path) for term in support))

    def allow_for_noise(self, noise: Array, support: Sequence[int], rivals: Sequence[int] = ()) -> None:
        """Remove the bias that noise in the columns causes (errors in variables; Fuller, 1987).

        The Gram matrix of the noise is subtracted from that of the data: all of it, or as much as leaves every
        combination of the candidates a positive residual. What that takes from the residual goes into its floor.

        Args:
            noise: The expected Gram matrix of what noise adds to the columns and, in the last place, to the target.
            support: A good support.
            rivals: The other terms that remain candidates.
        """
        among, scales = sorted({*support, *rivals}), np.append(self._norms, self._size)
        noise, at = noise / np.outer(scales, scales), np.ix_(*[[*among, -1]] * 2)
        largest = scipy.linalg.eigvalsh(noise[at], self._plain[at] + 1e-10 * np.eye(len(among) + 1))[-1]
        self._use(self._plain)
        before = self._solve(support)[1]
        self._use(self._plain - noise / max(largest / 0.98, 1))
        self._floor = math.sqrt(self._resolution**2 + max(before - self._solve(support)[1], 0))
        self._barred = [term for term in range(len(self.prices)) if term not in among]

    def _use(self, gram: Array) -> None:
        self._gram, self._moments, self._total = gram[:-1, :-1], gram[:-1, -1], float(gram[-1, -1])

    def ties(self, support: Sequence[int], margin: float) -> list[tuple[int, int]]:
        """Each term with the best other one that could take its place for under `margin` of log(residual)."""
        found, misfit = [], self._misfit(self._solve(support)[1])
        for term in (term for term in support if term not in self._kept):
            rest = [one for one in support if one != term]
            costs = self._costs_of_adding(rest, support)
            tied = np.flatnonzero(costs - self.prices - self.prices[rest].sum() < misfit + margin)
            found += [(term, int(tied[np.argmin(costs[tied])]))] if len(tied) else []
        return found

    def bootstrap(self, support: Sequence[int], seed: int) -> tuple[Array, Array]:
        """Each term's standard error, and its inclusion probability, from resampled blocks of rows.

        The latter is the share of resamples in which the support beats both dropping the term and exchanging it for
        its closest rival.
        """
        if not len(support):
            return np.zeros(0), np.zeros(0)
        support, rng = list(support), np.random.default_rng(seed)
        rests = [[one for one in support if one != term] for term in support]
        costs = [self._costs_of_adding(rest, support) for rest in rests]
        rivals = [
            rest + [int(np.argmin(one))] * bool(one.min() < np.inf) for rest, one in zip(rests, costs, strict=True)
        ]
        used = sorted({*support, *(term for rival in rivals for term in rival)})
        both = np.column_stack([self._columns[:, used], self._target])
        grams = np.array([block.T @ block for block in np.array_split(both, min(_BLOCKS, len(both)))])
        ridge = np.diag(np.where(self.prices[used] == 0, _RIDGE, 1e-14))

        def refit(gram: Array, terms: list[int]) -> tuple[Array, float]:
            at = [used.index(term) for term in terms]
            solution = np.linalg.solve((gram[:-1, :-1] + ridge)[np.ix_(at, at)], gram[at, -1])
            squares = max(gram[-1, -1] - solution @ gram[at, -1], 0)
            return solution, 0.5 * math.log(squares + self._resolution**2) + self.prices[terms].sum()

        solutions, wins = [], []
        for _ in range(_RESAMPLES):
            gram = grams[rng.integers(len(grams), size=len(grams))].sum(0)
            solution, cost = refit(gram, support)
            solutions.append(solution)
            wins.append([
                term in self._kept or all(cost <= refit(gram, one)[1] + 1e-9 for one in others)
                for term, *others in zip(support, rests, rivals, strict=True)
            ])  # fmt: skip
        return np.std(solutions, axis=0) * self._size / self._norms[support], np.mean(wins, axis=0)

    def _solve(self, support: Sequence[int]) -> tuple[Array, float]:
        at = list(support)
        solution = np.linalg.solve(self._gram[np.ix_(at, at)], self._moments[at])
        return solution.astype(float), self._total - float(solution @ self._moments[at])

    def _misfit(self, squares: Array | float) -> Array:
        return np.asarray(0.5 * np.log(np.maximum(squares, 0) + self._floor**2))

    def _costs_of_adding(self, support: list[int], barred: Sequence[int] = ()) -> Array:
        solution, squares = self._solve(support)
        rows = self._gram[support]
        left = self._gram.diagonal() - (rows * np.linalg.solve(rows[:, support], rows)).sum(0)
        gains = (self._moments - solution @ rows) ** 2 / np.maximum(left, _INDEPENDENT)
        costs = self._misfit(squares - gains) + self.prices + self.prices[support].sum()
        costs[left < _INDEPENDENT] = costs[[*support, *barred, *self._barred]] = np.inf
        return np.asarray(costs)

    def _without_the_weakest(self, support: list[int]) -> list[int]:
        solution, squares = self._solve(support)
        losses = solution**2 / np.abs(np.linalg.inv(self._gram[np.ix_(support, support)]).diagonal())
        costs = np.where(self.prices[support] > 0, self._misfit(squares + losses) - self.prices[support], np.inf)
        return [term for term in support if term != support[int(np.argmin(costs))]]

    def _forward(self) -> list[list[int]]:
        path = [self._kept]
        while len(path) <= min(_MOST_TERMS, len(self._target) // 3):
            costs = self._costs_of_adding(path[-1])
            if not np.isfinite(costs).any():
                break
            path.append([*path[-1], int(np.argmin(costs))])
        return path

    def _backward(self, support: list[int]) -> list[list[int]]:
        path = [support]
        while len(path[-1]) > len(self._kept):
            path.append(self._without_the_weakest(path[-1]))
        return path

    def _improved(self, support: list[int]) -> list[int]:
        """The best of the supports that exchanges lead to, from two terms more down to none."""
        best = support = self._exchanged(support)
        for _ in range(2):
            if np.isfinite(costs := self._costs_of_adding(support)).any():
                support = self._exchanged([*support, int(np.argmin(costs))])
                best = min(best, support, key=self.cost)
        while len(support) > len(self._kept):
            support = self._exchanged(self._without_the_weakest(support))
            best = min(best, support, key=self.cost)
        return best

    def _exchanged(self, support: list[int]) -> list[int]:
        least = self.cost(support)
        for _ in range(2 * len(support)):
            better = None
            for rest in ([one for one in support if one != term] for term in support if term not in self._kept):
                costs = self._costs_of_adding(rest, support)
                if costs.min(initial=math.inf) < least - 1e-6:
                    least, better = float(costs.min()), [*rest, int(np.argmin(costs))]
            if better is None:
                break
            support = better
        return support
