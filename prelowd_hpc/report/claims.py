"""The paper's six claims, each with a rule that decides it from a table of errors.

The rules were fixed from the published table alone. A gain is 1 - C1 / C0, of the means over seeds.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from prelowd_hpc.errors import counted

HOLDS, FAILS, NOT_TESTED = "holds", "does not hold", "not tested"
LEAST_EPOCHS = 2

_COEFFICIENTS = {"diffusion": (0.001, 0.002, 0.004), "advection": (0.1, 0.4, 1.0)}
_TUNINGS = [f"C{number}" for number in range(1, 9)]


class Place(NamedTuple):
    pde: str
    coefficient: float
    config: str
    samples: int
    rollout: int

    def __str__(self) -> str:
        samples = counted(self.samples, "sample")
        return f"{self.config} with {samples} on {self.pde} {self.coefficient:g}, rollout {self.rollout}"


class Cell(NamedTuple):
    error: float  # infinite for an overflow
    epochs: float = math.inf  # of the run that saw its data least often
    marked: bool = False  # it exploded, or does not beat no change. The paper gives no figures to tell that by


class Verdict(NamedTuple):
    number: int
    claim: str
    rule: str
    outcome: str
    evidence: str


class _Errors:
    """Answers for any cell, and notes those that cannot be trusted."""

    def __init__(self, cells: Mapping[Place, Cell]) -> None:
        self.cells = cells
        self.missing: set[Place] = set()
        self.undertrained: set[Place] = set()
        self.marked: set[Place] = set()

    def __call__(self, pde: str, coefficient: float, config: str, samples: int, rollout: int = 1) -> float:
        place = Place(pde, coefficient, config, samples, rollout)
        if place not in self.cells:
            self.missing.add(place)
            return 1.0
        if self.cells[place].epochs < LEAST_EPOCHS:
            self.undertrained.add(place)
        if self.cells[place].marked:
            self.marked.add(place)
        return min(max(self.cells[place].error, 1e-30), 1e30)

    def gains(
        self, pde: str, sizes: Iterable[int], rollouts: Iterable[int] = (1,), at: float | None = None
    ) -> list[float]:
        places = itertools.product([at] if at else _COEFFICIENTS[pde], sizes, rollouts)
        return [100 * (1 - self(pde, c, "C1", n, r) / self(pde, c, "C0", n, r)) for c, n, r in places]

    def doubts(self) -> list[str]:
        """Why no verdict can rest on the cells that were asked for."""
        kinds = {
            "Cells missing or short of seeds": self.missing,
            "Cells with a run that saw its data less than twice": self.undertrained,
            "Cells that exploded or are no better than no change": self.marked,
        }
        return [f"{kind}: {len(places)}, such as {min(places)}." for kind, places in kinds.items() if places]

    def typical(self, pde: str, config: str) -> float:
        return statistics.geometric_mean([self(pde, c, config, n) for c in _COEFFICIENTS[pde] for n in (8, 16, 32, 64)])


def _few_samples(errors: _Errors) -> tuple[bool, str]:
    gains = errors.gains("diffusion", (4, 8))
    return min(gains) > 0 and max(gains) >= 70, f"Gains from {min(gains):.0f}% to {max(gains):.0f}%."


def _many_samples(errors: _Errors) -> tuple[bool, str]:
    slow, fast = (statistics.mean(errors.gains("diffusion", [1024], (1, 5), at=nu)) for nu in (0.001, 0.004))
    short, long = (statistics.mean(errors.gains("diffusion", [1024], [rollout])) for rollout in (1, 5))
    evidence = f"Gain {slow:.0f}% at 0.001 and {fast:.0f}% at 0.004; {short:.0f}% at rollout 1 and {long:.0f}% at 5."
    return fast > slow + 2 and long > short + 2, evidence


def _best_configurations(errors: _Errors) -> tuple[bool, str]:
    best = sorted(_TUNINGS, key=lambda config: errors.typical("diffusion", config))[:3]
    ratio = errors.typical("advection", "C8") / errors.typical("advection", "C1")
    evidence = f"Best on diffusion: {', '.join(best)}. On advection C8 has {ratio:.2f} times C1's error."
    return set(best) == {"C1", "C2", "C8"} and ratio >= 1.5, evidence


def _eight_against_all(errors: _Errors) -> tuple[bool, str]:
    pairs = {r: (errors("diffusion", 0.004, "C1", 8, r), errors("diffusion", 0.004, "C0", 1024, r)) for r in (1, 5)}
    evidence = " ".join(f"Rollout {r}: C1 {few:.2f}%, C0 {many:.2f}%." for r, (few, many) in pairs.items())
    return all(few < many for few, many in pairs.values()), evidence


def _advection(errors: _Errors) -> tuple[bool, str]:
    diffusion, advection = (statistics.mean(errors.gains(pde, (4, 8))) for pde in _COEFFICIENTS)
    return (
        diffusion > 0 and advection < diffusion / 2,
        f"Gain {advection:.0f}% on advection, {diffusion:.0f}% on diffusion.",
    )


def _fewer_weights(errors: _Errors) -> tuple[bool, str]:
    wins = [
        statistics.median(errors("diffusion", c, config, n) for config in _TUNINGS[1:])
        < errors("diffusion", c, "C1", n)
        for c, n in itertools.product(_COEFFICIENTS["diffusion"], (1, 2))
    ]
    return all(wins), f"Fewer weights win in {sum(wins)} of {len(wins)} cells."


_CLAIMS: list[tuple[str, str, Callable[[_Errors], tuple[bool, str]]]] = [
    (
        "On diffusion C1 beats C0, by up to about 80% with few samples.",
        "Three coefficients, 4 and 8 samples, rollout 1: every gain is positive, and the largest at least 70%.",
        _few_samples,
    ),
    (
        "With many samples the gain grows with the diffusion coefficient, and over a rollout.",
        "1,024 samples: the mean gain over both rollouts is over 2 points higher at 0.004 than at 0.001, and the mean "
        "gain over the three coefficients is over 2 points higher at rollout 5 than at 1.",
        _many_samples,
    ),
    (
        "From 8 samples up C1, C2 and C8 are the best fine-tunings on diffusion, while C8 is poor on advection.",
        "Geometric means over three coefficients and 8, 16, 32 and 64 samples, rollout 1: these are the best three of "
        "C1 to C8 on diffusion, and on advection C8 has at least 1.5 times C1's error.",
        _best_configurations,
    ),
    (
        "C1 with 8 samples beats C0 with 1,024 at coefficient 0.004.",
        "Its error is lower at both rollouts.",
        _eight_against_all,
    ),
    (
        "The gain on advection is much smaller.",
        "Means over three coefficients and 4 and 8 samples, rollout 1: diffusion's gain is positive, and advection's "
        "under half of it.",
        _advection,
    ),
    (
        "With 1 or 2 samples on diffusion, tuning fewer weights beats C1.",
        "Three coefficients, rollout 1: in each of the six cells the median error of C2 to C8 is below C1's.",
        _fewer_weights,
    ),
]


def judge(cells: Mapping[Place, Cell]) -> list[Verdict]:
    """`cells` holds only those whose seeds have all finished."""
    verdicts = []
    for number, (claim, rule, decide) in enumerate(_CLAIMS, start=1):
        errors = _Errors(cells)
        holds, evidence = decide(errors)
        doubts = " ".join(errors.doubts())
        outcome = NOT_TESTED if doubts else HOLDS if holds else FAILS
        verdicts.append(Verdict(number, claim, rule, outcome, doubts or evidence))
    return verdicts
