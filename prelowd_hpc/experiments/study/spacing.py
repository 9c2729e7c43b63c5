"""The spacing and the time step of a case's source, and of its held-out files, against those of its target."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

from prelowd_hpc.experiments.study.cases import Case
from prelowd_hpc.experiments.study.files import Files
from prelowd_hpc.experiments.study.tasks import DataImport, DataTask, Generation
from prelowd_hpc.numerics.data_info import DataInfo, quantity, unit_conversion
from prelowd_hpc.plugins.method import GridScaling
from prelowd_hpc.settings.validation import SettingsConflict

_TOLERANCE = 1e-3  # within which two boxes or two time steps are the same to a network
_ROUNDING = 1e-6  # of coordinates in float32


class GridSteps(NamedTuple):
    """The grid spacing and time step of data after any strides. Where none is stated, the file's own counts as 1."""

    spacing: tuple[float, ...]
    dt: float
    knows_spacing: bool
    knows_dt: bool


def info_of(data: DataTask) -> DataInfo:
    """The spacing, time step, units and offsets that a model of this data records."""
    if isinstance(data, Generation):
        return DataInfo(tuple(1 / points for points in data.grid), data.dt)
    return data.parts[-1].own.info


def steps_of(data: DataTask) -> GridSteps:
    """The spacing along each axis and the time step of a dataset, and whether each is known."""
    info = info_of(data)
    spacing, dt = tuple(filter(None, info.spacing)), info.dt
    if isinstance(data, Generation):
        return GridSteps(spacing, data.dt, True, True)
    files = data.parts[-1]
    if len(given := files.spacing or (1.0,)) not in (1, data.dims):
        raise SettingsConflict(
            f"{files.path[0]} has {len(given)} spacings for {data.dims} axes.\nGive one, or one per axis.", "datasets"
        )
    knows_spacing, knows_dt = bool(files.spacing) or len(spacing) == data.dims, bool(files.dt or dt)
    if files.spacing or not knows_spacing:
        spacing = tuple(one * files.space_stride for one in given) * (data.dims // len(given))
    if files.dt or not dt:
        dt = (files.dt or 1.0) * files.time_stride
    return GridSteps(spacing, dt, knows_spacing, knows_dt)


def grid_scaling_of(case: Case) -> GridScaling:
    """The target's spacing and time step, divided by the source's.

    Where one side states none, the two are taken to be equal before any strides.
    """
    assert case.source
    ours, theirs, dims = steps_of(case.target), steps_of(case.source), case.target.dims
    here, there = info_of(case.target), info_of(case.source)
    lengths = [unit_conversion(here.spacing_of(a)[1], there.spacing_of(0)[1], "The spacing")[0] for a in range(dims)]
    spacing = tuple(one * unit / theirs.spacing[0] for one, unit in zip(ours.spacing, lengths, strict=True))
    time = ours.dt * unit_conversion(here.time_units, there.time_units, "The time step")[0] / theirs.dt
    source, target = case.dataset.source, case.dataset.target
    if ours.knows_spacing != theirs.knows_spacing:
        if source and target and not (source.spacing or target.spacing):
            spacing = (target.space_stride / source.space_stride,) * dims
        elif (source and target) or set(case.target.grid) != set(case.source.grid):
            raise _one_sided("spacing", source if ours.knows_spacing else target)
        else:
            spacing = (1.0,) * dims
    if ours.knows_dt != theirs.knows_dt:
        if source and target and (source.dt or target.dt):
            raise _one_sided("dt", source if ours.knows_dt else target)
        time = (target.time_stride if target else 1) / (source.time_stride if source else 1)
    if beyond := [axis for axis in case.axes or () if axis >= dims]:
        raise SettingsConflict(f"a rate is for axis {beyond[0]}, and the target has {dims}.\nCount from 0.", "datasets")
    return GridScaling(case.axes or tuple(range(dims)), tuple(map(_rounded, spacing)), _rounded(time))


def is_assumed(case: Case) -> bool:
    """Whether the source and the target differ in size, and yet their spacings are unknown and taken to be equal."""
    assert case.source
    is_known = steps_of(case.target).knows_spacing and steps_of(case.source).knows_spacing
    return not is_known and case.source.grid[0] != case.target.grid[0]


def _one_sided(key: str, files: Files | None) -> SettingsConflict:
    assert files
    return SettingsConflict(
        f"the {key} of {files.path[0]} is needed, since that of the other side is known.\n"
        f"State it, as in {{path: ..., {key}: 0.01}}. Generated data lies on the unit cube.",
        "datasets",
    )


def _rounded(ratio: float) -> float:
    """Round a ratio to nine digits, and to 1 if it is that close, so that 0.3 / 0.1 is 3 in any precision."""
    return 1.0 if math.isclose(ratio, 1, rel_tol=_ROUNDING) else float(f"{ratio:.9g}")


class NamedGrid(NamedTuple):
    """The spacing, time step and cells of a dataset or of a model's training data, with a name for messages."""

    name: str  # in messages
    info: DataInfo
    cells: tuple[int, ...]

    @classmethod
    def of(cls, data: DataTask, role: str) -> "NamedGrid":
        name = Path(data.parts[-1].path[0]).name if isinstance(data, DataImport) else "generated"
        return cls(f"the {role} ({name})", info_of(data), data.grid)


def difference(ours: NamedGrid, theirs: NamedGrid, *, keeps_box: bool) -> str | None:
    """Say why a model of `theirs` cannot step `ours`, with the two values. What either leaves unknown is equal.

    Args:
        ours: The data.
        theirs: The model's. Axes that it lacks are like its first.
        keeps_box: Whether the model takes any resolution of its box, as a network does. A fitted equation takes any
            box with its spacing.
    """
    here, there = ours.info, theirs.info
    if not math.isclose(here.dt_ratio(there) or 1, 1, rel_tol=_TOLERANCE):
        steps = [quantity(one.dt or 0, one.time_units) for one in (here, there)]
        return f"{ours.name} has a time step of {steps[0]}, and {theirs.name} of {steps[1]}"
    for axis, ratio in enumerate(here.spacing_ratios(there, len(ours.cells)) if theirs.cells else ()):
        cells = [one.cells[axis if axis < len(one.cells) else 0] if keeps_box else 1 for one in (ours, theirs)]
        if ratio and not math.isclose(ratio * cells[0], cells[1], rel_tol=_TOLERANCE):
            each = zip(cells, (here.spacing_of(axis), there.spacing_of(axis)), strict=True)
            sizes = [quantity(count * (spacing or 0), units) for count, (spacing, units) in each]
            what = f"a box of {sizes[0]}" if keeps_box else f"a spacing of {sizes[0]}"
            return f"{ours.name} has {what} along {'xyz'[axis]}, and {theirs.name} of {sizes[1]}"
    return None


def source_difference(case: Case) -> str | None:
    """Say how the box or time step of a case's source or saved model differs from the target's, or return None."""
    target, saved = NamedGrid.of(case.target, "target"), case.dataset.pretrained
    if saved and saved.info:
        return difference(
            target, NamedGrid(f"the model {Path(saved.path).name}", saved.info, saved.grid or ()), keeps_box=True
        )
    return difference(target, NamedGrid.of(case.source, "source"), keeps_box=True) if case.source else None


def check_steps(case: Case) -> None:
    """Refuse to score a model on a time step, a box or an offset that it was not made for."""
    if case.within:
        return
    for config in case.configs:
        is_zero_shot = config.method.traits.source and not (config.method.pretrains or config.variant.samples)
        if is_zero_shot and (why := source_difference(case) or _offset_difference(case)):
            raise SettingsConflict(
                f"{why}.\n{config.name} applies the source's network as it is. Make them equal, or leave it out of "
                "grid.configs: R0 takes any time step and box, and fine-tuning learns them.",
                "datasets",
            )
    target = NamedGrid.of(case.target, "target")
    for role, files in case.dataset.files.items():
        if role not in ("validation", "test") or not case.dataset.target:
            continue
        held_out, given = NamedGrid.of(DataImport(files), f"{role} data"), case.dataset.target
        # What the study states for the target holds for these files too.
        info = dataclasses.replace(held_out.info, spacing=()) if given.spacing else held_out.info
        held_out = held_out._replace(info=dataclasses.replace(info, dt=None) if given.dt else info)
        for keeps_box in {not config.method.pretrains for config in case.configs}:
            if why := difference(held_out, target, keeps_box=keeps_box):
                raise SettingsConflict(f"{why}.\nMake them equal, with strides if need be.", "datasets")
        offsets = [[one.info.offset_of(place) for place in range(case.target.channels)] for one in (held_out, target)]
        if offsets[0] != offsets[1]:
            raise SettingsConflict(
                f"{held_out.name} has the offsets {offsets[0]}, and {target.name} {offsets[1]}.\nGive both the same.",
                "datasets",
            )


def _offset_difference(case: Case) -> str | None:
    """Say how a saved model's units or offsets differ from the target's, or return None if they do not."""
    saved, domain, info = case.dataset.pretrained, case.source_domain, info_of(case.target)
    if not (saved and saved.info and domain):
        return None
    for own, place in enumerate(case.domain.indices(domain.channels)):
        name, ours, theirs = domain.channels[own], info.units_of(place), saved.info.units_of(own)
        if unit_conversion(ours, theirs, name) != (1, 0):
            return f"{name} is in {ours} in the target, and in {theirs} in the saved model"
        if info.offset_of(place) != saved.info.offset_of(own):
            offsets = f"{info.offset_of(place):.15g} in the target, and {saved.info.offset_of(own):.15g}"
            return f"{name} has an `offset` of {offsets} in the saved model"
    return None
