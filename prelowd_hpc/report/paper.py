"""Comparing a study with the paper: its published errors, its settings and its six claims.

paper-tables.csv holds Tables 2 to 7 of Hemmasian and Barati Farimani, "Pretraining a Neural Operator in Lower
Dimensions". C0 trains from scratch, C1 fine-tunes every weight, and C2 to C8 fine-tune some. A gain is 1 - C1's error /
C0's error, of the means over seeds.

`_CLAIMS` states each claim, its rule, and the function that applies the rule and returns whether the claim holds, with
the evidence. The rules were fixed from the published table alone.
"""

import csv
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from prelowd_hpc.errors import counted
from prelowd_hpc.experiments.study.cases import Case, cases_of
from prelowd_hpc.experiments.study.documents import STUDY, read_study
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.report.formats import Table
from prelowd_hpc.report.reading import ALL_FIELDS, VALIDATION
from prelowd_hpc.report.results import MIN_EPOCHS, Results, shorten_paths
from prelowd_hpc.report.tables import mark, percent, setting_text, sweep_labels

HOLDS, FAILS, NOT_TESTED = "holds", "does not hold", "not tested"

_COEFFICIENTS = {"diffusion": (0.001, 0.002, 0.004), "advection": (0.1, 0.4, 1.0)}
_FINE_TUNINGS = [f"C{number}" for number in range(1, 9)]


class CellKey(NamedTuple):
    """The position of one entry in the paper's tables."""

    pde: str
    coefficient: float
    config: str
    samples: int
    rollout: int

    def __str__(self) -> str:
        samples = counted(self.samples, "sample")
        return f"{self.config} with {samples} on {self.pde} {self.coefficient:g}, rollout {self.rollout}"


class Cell(NamedTuple):
    """One entry of the paper's tables, published or measured.

    Attributes:
        error: The mean relative L2 error in percent; infinite after an overflow.
        epochs: The fewest epochs that any of its runs trained for.
        marked: Whether it exploded or does not beat persistence. For published entries that is unknown.
    """

    error: float
    epochs: float = math.inf
    marked: bool = False


class ClaimVerdict(NamedTuple):
    """The test of one claim. `outcome` is `HOLDS`, `FAILS` or `NOT_TESTED`, and `evidence` says why."""

    number: int
    claim: str
    rule: str
    outcome: str
    evidence: str


class _ErrorLookup:
    """Looks up errors for a claim's rule, and records which of the cells are missing or cannot be trusted."""

    def __init__(self, cells: Mapping[CellKey, Cell]) -> None:
        self.cells = cells
        self.missing: set[CellKey] = set()
        self.undertrained: set[CellKey] = set()
        self.marked: set[CellKey] = set()

    def __call__(self, pde: str, coefficient: float, config: str, samples: int, rollout: int = 1) -> float:
        """Return a cell's error in percent. A missing cell gives 1, and voids the verdict through `caveats`."""
        key = CellKey(pde, coefficient, config, samples, rollout)
        if key not in self.cells:
            self.missing.add(key)
            return 1.0
        if self.cells[key].epochs < MIN_EPOCHS:
            self.undertrained.add(key)
        if self.cells[key].marked:
            self.marked.add(key)
        return min(max(self.cells[key].error, 1e-30), 1e30)

    def gains(
        self, pde: str, sizes: Iterable[int], rollouts: Iterable[int] = (1,), at: float | None = None
    ) -> list[float]:
        """List C1's gains over C0 in percent, at the coefficient `at` or at all three of the paper's."""
        by_key = itertools.product([at] if at else _COEFFICIENTS[pde], sizes, rollouts)
        return [100 * (1 - self(pde, c, "C1", n, r) / self(pde, c, "C0", n, r)) for c, n, r in by_key]

    def caveats(self) -> list[str]:
        """List the reasons why no verdict can rest on the cells that were looked up."""
        kinds = {
            "Cells missing or short of seeds": self.missing,
            "Cells with a run that trained for fewer than two epochs": self.undertrained,
            "Cells that exploded or are no better than persistence": self.marked,
        }
        return [f"{kind}: {len(by_key)}, such as {min(by_key)}." for kind, by_key in kinds.items() if by_key]

    def geometric_mean(self, pde: str, config: str) -> float:
        """Average a configuration's next-step error over the three coefficients and 8 to 64 samples."""
        return statistics.geometric_mean([self(pde, c, config, n) for c in _COEFFICIENTS[pde] for n in (8, 16, 32, 64)])


def _few_samples(errors: _ErrorLookup) -> tuple[bool, str]:
    gains = errors.gains("diffusion", (4, 8))
    return min(gains) > 0 and max(gains) >= 70, f"Gains from {min(gains):.0f}% to {max(gains):.0f}%."


def _many_samples(errors: _ErrorLookup) -> tuple[bool, str]:
    slow, fast = (statistics.mean(errors.gains("diffusion", [1024], (1, 5), at=nu)) for nu in (0.001, 0.004))
    short, long = (statistics.mean(errors.gains("diffusion", [1024], [rollout])) for rollout in (1, 5))
    evidence = f"Gain {slow:.0f}% at 0.001 and {fast:.0f}% at 0.004; {short:.0f}% at rollout 1 and {long:.0f}% at 5."
    return fast > slow + 2 and long > short + 2, evidence


def _best_configurations(errors: _ErrorLookup) -> tuple[bool, str]:
    best = sorted(_FINE_TUNINGS, key=lambda config: errors.geometric_mean("diffusion", config))[:3]
    ratio = errors.geometric_mean("advection", "C8") / errors.geometric_mean("advection", "C1")
    evidence = f"Best on diffusion: {', '.join(best)}. On advection C8 has {ratio:.2f} times C1's error."
    return set(best) == {"C1", "C2", "C8"} and ratio >= 1.5, evidence


def _eight_samples_against_1024(errors: _ErrorLookup) -> tuple[bool, str]:
    pairs = {r: (errors("diffusion", 0.004, "C1", 8, r), errors("diffusion", 0.004, "C0", 1024, r)) for r in (1, 5)}
    evidence = " ".join(f"Rollout {r}: C1 {few_shot:.2f}%, C0 {many:.2f}%." for r, (few_shot, many) in pairs.items())
    return all(few_shot < many for few_shot, many in pairs.values()), evidence


def _advection(errors: _ErrorLookup) -> tuple[bool, str]:
    diffusion, advection = (statistics.mean(errors.gains(pde, (4, 8))) for pde in _COEFFICIENTS)
    return (
        diffusion > 0 and advection < diffusion / 2,
        f"Gain {advection:.0f}% on advection, {diffusion:.0f}% on diffusion.",
    )


def _fewer_weights(errors: _ErrorLookup) -> tuple[bool, str]:
    wins = [
        statistics.median(errors("diffusion", c, config, n) for config in _FINE_TUNINGS[1:])
        < errors("diffusion", c, "C1", n)
        for c, n in itertools.product(_COEFFICIENTS["diffusion"], (1, 2))
    ]
    return all(wins), f"Fewer weights win in {sum(wins)} of {len(wins)} cells."


_CLAIMS: list[tuple[str, str, Callable[[_ErrorLookup], tuple[bool, str]]]] = [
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
        _eight_samples_against_1024,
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


def judge_claims(cells: Mapping[CellKey, Cell]) -> list[ClaimVerdict]:
    """Test the paper's six claims on `cells`, which must hold only cells whose seeds have all finished."""
    verdicts = []
    for number, (claim, rule, decide) in enumerate(_CLAIMS, start=1):
        errors = _ErrorLookup(cells)
        holds, evidence = decide(errors)
        caveats = " ".join(errors.caveats())
        outcome = NOT_TESTED if caveats else HOLDS if holds else FAILS
        verdicts.append(ClaimVerdict(number, claim, rule, outcome, caveats or evidence))
    return verdicts


_DATA_DIFFERENCES = [
    "The data is drawn anew. The authors' 2D fields are velocities from a PDEBench flow file, at every second point.",
    "Advection is exact here. Theirs is a numerical solution in 1D, and in 2D a bilinear interpolation that is wrong "
    "at the periodic boundary.",
]
_HALF = "Runs may train in half precision, as results.csv records; theirs were in fp32."
_STALLS = "Runs stop early once the learning-rate schedule has stalled; theirs took all 5,000 steps."
_SECTIONS = ("data", "source", "target", "model", "training", "pretraining")
_NOT_LISTED = ("training.compile", "training.precision", "data.test")  # without effect, or in other_differences


@dataclass(frozen=True)
class Comparison:
    """A study beside the paper, at one point of the sweep.

    Attributes:
        title: The swept settings, or "" without a sweep.
        verdicts: One for each claim.
        tables: Measured and published errors side by side, for each dataset.
        cells: The same errors as rows of comparison.csv.
    """

    title: str
    verdicts: list[ClaimVerdict]
    tables: list[Table]
    cells: pd.DataFrame


def published() -> dict[CellKey, Cell]:
    """Read the paper's errors. An entry printed as ">100" becomes infinite."""
    with Path(__file__).with_name("paper-tables.csv").open(newline="") as file:
        return {
            CellKey(
                row["pde"], float(row["coefficient"]), row["config"], int(row["samples"]), int(row["rollout"])
            ): Cell(math.inf if row["error_percent"] == ">100" else float(row["error_percent"]))
            for row in csv.DictReader(file)
        }


def compare(results: Results) -> Iterator[Comparison]:
    """Compare the validation errors on the paper's datasets with the published ones, at each point of the sweep."""
    paper, swept = published(), results.case_keys[1:]
    names = {case.name for case in cases_of(results.workspace.study) if _is_papers_dataset(case)}
    summary = results.cells[results.cells["dataset"].isin(names)]
    summary = summary[(summary["split"] == VALIDATION) & (summary["channel"] == ALL_FIELDS)]
    for point, part in summary.groupby(swept, sort=False) if swept else [((), summary)]:
        cells: list[Any] = [
            cell for cell in part.itertuples() if cell.seeds and cell.dataset == f"{cell.pde}-{cell.coefficient:g}"
        ]
        by_key = {CellKey(cell.pde, cell.coefficient, cell.config, cell.samples, cell.rollout): cell for cell in cells}
        ours = {key: Cell(cell.error_percent, cell.epochs, cell.marked) for key, cell in by_key.items()}
        complete = {key: ours[key] for key, cell in by_key.items() if cell.seeds == cell.planned_seeds}
        both = {key: (cell.error, paper[key].error) for key, cell in ours.items() if key in paper}
        frame = pd.DataFrame(
            [(*key, *pair) for key, pair in both.items()],
            columns=[*CellKey._fields, "error_percent", "paper_percent"],
        )
        settings: dict[str, Any] = dict(zip(swept, point, strict=True))
        title = ", ".join(sweep_labels(swept, point))
        texts = {key: f"{percent(a)}{mark(by_key[key])} / {percent(b)}" for key, (a, b) in both.items()}
        yield Comparison(title, judge_claims(complete), list(_side_by_side_tables(texts)), frame.assign(**settings))


def _is_papers_dataset(case: Case) -> bool:
    """Tell whether a dataset is generated as in the paper: periodic, by the built-in solver, without parameters."""
    dataset = case.dataset
    return not (dataset.target or dataset.solver or dataset.parameters) and case.domain.is_periodic


def _side_by_side_tables(both: dict[CellKey, str]) -> Iterator[Table]:
    for pde, coefficient in dict.fromkeys(key[:2] for key in both):
        texts = {key[2:]: text for key, text in both.items() if key[:2] == (pde, coefficient)}
        configs = sorted({config for config, _, _ in texts})
        lines = sorted({(rollout, samples) for _, samples, rollout in texts})
        rows = [[str(r), str(n), *(texts.get((config, n, r), "") for config in configs)] for r, n in lines]
        title = f"{pde}, coefficient {coefficient:g}: ours / published"
        yield Table(title, ["rollout", "samples", *configs], rows, [None] * len(rows), 2)


def differences(study: Study) -> Table:
    """Tabulate the settings in which the study departs from the paper's text or the authors' released code."""
    studies = [study, *(read_study(STUDY.shipped()[name]) for name in ("paper", "paper-released"))]
    columns = [_settings(one) for one in studies]
    rows = [[name, *(column.get(name, "none") for column in columns)] for name in columns[0]]
    rows = [row for row in rows if len(set(row[1:])) > 1]
    return Table(
        "Settings that differ", ["setting", "this study", "paper's text", "released code"], rows, [None] * len(rows), 1
    )


def _settings(study: Study) -> dict[str, str]:
    values = {f"{section}.{key}": value for section in _SECTIONS for key, value in getattr(study, section)}
    values |= {f"model.options.{name}": value for name, value in values.pop("model.options").items()}
    values |= {"grid.seeds": len(study.grid.seeds), "evaluation.starts": study.evaluation.starts}
    listed = {name: (value,) for name, value in values.items()} | study.sweep
    return {name: _listed(one) for name, one in listed.items() if not name.endswith(_NOT_LISTED)}


def _listed(values: tuple[Any, ...]) -> str:
    texts = [Path(value.path).name if isinstance(value, Code) else setting_text(value) for value in values]
    names = shorten_paths(texts)
    return ", ".join(names.get(text, text) for text in texts)


def other_differences(study: Study) -> list[str]:
    """List the departures from the paper that no single setting shows, such as how the data is made."""
    studies = [case.study for case in cases_of(study)]
    recipes = [recipe for one in studies for recipe in (one.training, one.pretraining)]
    stalls = any(recipe.stop_when_stalled and recipe.schedule == "plateau" for recipe in recipes)
    may_be_half = any(recipe.precision != "fp32" for recipe in recipes)
    return [*_DATA_DIFFERENCES, *([_STALLS] if stalls else []), *([_HALF] if may_be_half else [])]
