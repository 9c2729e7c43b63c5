"""The spacing and the time step of a case's source, against those of its target."""

from typing import NamedTuple

from prelowd_hpc.experiments.study.cases import Case
from prelowd_hpc.experiments.study.files import Files
from prelowd_hpc.experiments.study.tasks import DataTask, Generation
from prelowd_hpc.plugins.method import GridScaling
from prelowd_hpc.settings.validation import SettingsConflict


class GridSteps(NamedTuple):
    """Of data as it is read, so after any strides. Where files do not state them, their own count as 1."""

    spacing: tuple[float, ...]
    dt: float
    knows_spacing: bool
    knows_dt: bool


def steps_of(data: DataTask) -> GridSteps:
    if isinstance(data, Generation):
        return GridSteps(tuple(1 / points for points in data.grid), data.dt, True, True)
    files = data.parts[-1]
    if len(given := files.spacing or (1.0,)) not in (1, data.dims):
        raise SettingsConflict(
            f"{files.path[0]} has {len(given)} spacings for {data.dims} axes.\nGive one, or one per axis.", "datasets"
        )
    spacing = tuple(one * files.space_stride for one in given) * (data.dims // len(given))
    return GridSteps(spacing, (files.dt or 1.0) * files.time_stride, bool(files.spacing), bool(files.dt))


def grid_scaling_of(case: Case) -> GridScaling:
    """What neither side states is equal in both."""
    assert case.source
    ours, theirs, dims = steps_of(case.target), steps_of(case.source), case.target.dims
    spacing, time = tuple(one / theirs.spacing[0] for one in ours.spacing), ours.dt / theirs.dt
    both_files = case.family.source and case.family.target
    if ours.knows_spacing != theirs.knows_spacing:
        if both_files or set(case.target.grid) != set(case.source.grid):
            raise _one_sided("spacing", case.family.source if ours.knows_spacing else case.family.target)
        spacing = (1.0,) * dims
    if ours.knows_dt != theirs.knows_dt:
        if both_files:
            raise _one_sided("dt", case.family.source if ours.knows_dt else case.family.target)
        time = 1 / theirs.dt if ours.knows_dt else ours.dt  # a stride
    if beyond := [axis for axis in case.axes or () if axis >= dims]:
        raise SettingsConflict(f"a rate is for axis {beyond[0]}, and the target has {dims}.\nCount from 0.", "datasets")
    return GridScaling(case.axes or tuple(range(dims)), tuple(map(_rounded, spacing)), _rounded(time))


def is_assumed(case: Case) -> bool:
    """Whether grids of different sizes are taken to have one spacing."""
    assert case.source
    return not steps_of(case.target).knows_spacing and case.source.grid[0] != case.target.grid[0]


def _one_sided(key: str, files: Files | None) -> SettingsConflict:
    assert files
    return SettingsConflict(
        f"the {key} of {files.path[0]} is needed, since that of the other side is known.\n"
        f"State it, as in {{path: ..., {key}: 0.01}}. Generated data lies on the unit cube.",
        "datasets",
    )


def _rounded(ratio: float) -> float:
    """So that 0.3 / 0.1 is 3."""
    return float(f"{ratio:.9g}")
