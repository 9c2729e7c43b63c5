"""What `train` and `discover` share: the data that is held out, the call of the training loop, and the score."""

import copy
import dataclasses
import itertools
import logging
import math
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.api.inputs import Options, as_operator
from prelowd_hpc.discovery.pipeline import Options as DiscoveryOptions
from prelowd_hpc.discovery.pipeline import discover_equation
from prelowd_hpc.errors import InputError
from prelowd_hpc.evaluation.rollouts import RolloutScores, predictor
from prelowd_hpc.hardware.devices import default_device, exact_float32
from prelowd_hpc.hardware.host import available_memory
from prelowd_hpc.io.digests import Digests
from prelowd_hpc.io.files import cache_folder, check_room
from prelowd_hpc.io.trajectories import Trajectories
from prelowd_hpc.numerics.data_info import DataInfo
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.model_files import training_data
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.operators.scaling import conserves_mean
from prelowd_hpc.progress import progress_bar
from prelowd_hpc.training.execution import choose_execution
from prelowd_hpc.training.fit import Fit, FitHooks, FitSpec, FitState, isolated_randomness

log = logging.getLogger(__name__)

_HELD_OUT_ONE_IN = 5  # trajectories, or snapshots where there are fewer trajectories than this
_MOST_HELD_OUT = 64  # trajectories, by default
_SHARE_IN_MEMORY = 0.25  # of the memory: larger data is mapped from a temporary file
_SHARE_OF_ONE = 0.02  # of the memory: a longer trajectory is cut up, since fits make copies of one in float64
_BLOCK_VALUES = 2**21
_SOURCE_EFFORT = 0.1  # of a discovery that has only to tell which kinds of terms there are
_DISTINCT_MEANS = 0.05  # of a field's variation in space


class DataSplit(NamedTuple):
    """Trajectories to fit to, and others that are only scored. Both are (samples, snapshots, channels, *grid)."""

    training: Tensor
    held_out: Tensor
    description: str  # of what is held out


def split_data(data: Trajectories, validation: Any, options: Options) -> DataSplit:
    """Hold some data out of the fit.

    Args:
        data: All that the user gave.
        validation: A number of trajectories to take from the end, or other data. None takes a fifth of the
            trajectories, or of the time if there are fewer than five.
        options: How to read other data.
    """
    count, snapshots = data.shape[:2]
    rows, times = range(count), range(snapshots)
    if validation is None and count < _HELD_OUT_ONE_IN and snapshots > 2:
        steps = math.ceil((snapshots - 1) / _HELD_OUT_ONE_IN)
        # The held-out rollout starts from the last snapshot of the training data, which it is not scored on.
        held_out = _load(data, rows, times[-steps - 1 :])
        return DataSplit(
            _load(data, rows, times[:-steps], cut=True), held_out, f"the last {steps} of {snapshots} snapshots"
        )
    if validation is None:
        validation = min(max(count // _HELD_OUT_ONE_IN, 1), _MOST_HELD_OUT, count - 1)
    if not np.isscalar(validation) or isinstance(validation, str):
        other = options.trajectories(validation, like=data)
        ratios = (*other.info.spacing_ratios(data.info, data.domain.dims), other.info.dt_ratio(data.info))
        if other.domain != data.domain or set(ratios) - {None, 1.0}:
            raise InputError(
                f"{options.function}: the validation data has another grid, time step or boundary than the data. "
                "Leave it out, and score the model on it with pl.evaluate."
            )
        held_out = _load(other, range(other.shape[0]), range(other.shape[1]))
        return DataSplit(_load(data, rows, times, cut=True), held_out, "the validation data")
    if not isinstance(validation, int | np.integer) or not 0 <= validation < count:
        raise InputError(
            f"{options.function}: validation is {validation!r}. Give a number of trajectories from 0 to {count - 1}, "
            "or other data."
        )
    kept = count - int(validation)
    training, held_out = _load(data, rows[:kept], times, cut=True), _load(data, rows[kept:], times)
    return DataSplit(training, held_out, f"the last {validation} of {count} trajectories")


def _load(data: Trajectories, rows: range, times: range, *, cut: bool = False) -> Tensor:
    """Read these trajectories and snapshots block by block: (samples, snapshots, channels, *grid).

    Data that is large for this machine goes into a nameless temporary file, which the operating system pages in and
    out. With `cut`, a very long trajectory becomes several, each of which starts within the one before.
    """
    snapshot, memory = math.prod(data.shape[2:]), available_memory()
    most = max(3, int(_SHARE_OF_ONE * memory / (4 * snapshot))) if cut else len(times)
    pieces = math.ceil((len(times) - 1) / (most - 1))
    length = math.ceil((len(times) - 1) / pieces) + 1
    starts = [min(piece * (length - 1), len(times) - length) for piece in range(pieces)]
    shape = (len(rows), pieces, length, *data.shape[2:])
    if (size := 4 * math.prod(shape)) <= _SHARE_IN_MEMORY * memory:
        values = np.empty(shape, np.float32)
    else:
        (folder := cache_folder()).mkdir(parents=True, exist_ok=True)  # /tmp is often held in memory
        check_room(
            folder, size, "Thin it with `time_stride` or `space_stride`, or set XDG_CACHE_HOME to a larger disk."
        )
        with tempfile.TemporaryFile(dir=folder) as file:
            values = np.memmap(file, np.float32, "w+", shape=shape)
    steps = max(1, _BLOCK_VALUES // snapshot)
    together = max(1, steps // length)
    blocks = list(itertools.product(range(0, len(rows), together), range(pieces), range(0, length, steps)))
    with progress_bar("Reading", len(blocks)) as update:
        for done, (row, piece, step) in enumerate(blocks):
            window = times[starts[piece] :][:length][step : step + steps]
            values[row : row + together, piece, step : step + steps] = data.read(rows[row : row + together], window)
            update(done)
    return torch.from_numpy(values).flatten(0, 1)


def source_copy(model: Any, function: str) -> Operator:
    """A copy of the user's `model=` to go on from, so that theirs stays as it is."""
    source = copy.deepcopy(as_operator(model, function)).cpu().float()
    source.adds_offsets, source.held_out, source.fields_with_sources = False, None, None
    return source


class _ProgressBar(FitHooks):
    def __init__(self, update: Callable[[float], None]) -> None:
        self._update = update

    def on_progress(self, fraction: float, position: str, state: Callable[[], FitState]) -> None:
        self._update(100 * fraction)


def fit_and_score(spec: FitSpec, data: Trajectories, split: DataSplit, title: str) -> Operator:
    """Run the training loop under a progress bar, and score the result on the held-out data.

    Returns:
        The model on the CPU, with its `data_info` and `held_out`. It takes and gives values with their offsets.
    """
    device, training = default_device(), spec.training
    operations = spec.config.method.cost(spec.config, spec.model, spec.domain).step
    execution = choose_execution(
        training, device, spec.domain.dims, operations * training.iterations * training.batch_size
    )
    with exact_float32(), isolated_randomness(device):
        with progress_bar(title, 100) as update:
            fit = Fit(spec, execution, _ProgressBar(update))
            fit.run()
        fit.summary()  # raises if the weights have diverged
        model = fit.model
        model.data_info, model.adds_offsets = _with_range(data, split.training, spec), False
        model.held_out = _held_out_errors(model.to(device), split)
    model.adds_offsets = True
    return model.cpu().eval().requires_grad_(True)


def fields_with_sources(lines: Tensor, domain: Domain) -> list[str] | None:
    """Find the fields whose equation has a term without derivatives, which operator splitting would count per axis.

    A constant mean does not rule one out, since u_t = -u keeps a mean of zero. So the equation is discovered.

    Args:
        lines: 1D trajectories, (samples, snapshots, channels, x).
        domain: Their channels and boundaries.

    Returns:
        Their names, or None if the data does not tell.
    """
    equation = discover_equation(lines.numpy(), domain, [1.0], 1.0, DiscoveryOptions(width=0, effort=_SOURCE_EFFORT))
    if equation.diagnosis.found and not equation.diagnosis.cause:
        return sorted({part.field for part in equation.parts if not part.axes})
    # No equation fits well, as with shocks. But a source would move means that differ between the trajectories.
    starts = lines[:, 0]
    means_differ = starts.mean(2).std(0, correction=0) > _DISTINCT_MEANS * starts.std(2).mean(0)
    is_conserved = conserves_mean(lines, domain) & means_differ
    return [] if is_conserved[domain.indices(domain.predicted)].all() else None


def _with_range(data: Trajectories, training: Tensor, spec: FitSpec) -> DataInfo:
    """The data's description, with the range of the values that the model or its sources have trained on."""
    info, ranges = data.info.with_range_of(training), []
    for place, (name, ends) in enumerate(zip(data.domain.channels, info.value_range, strict=True)):
        inherited = [
            end + info.offset_of(place) for one in spec.sources for end in one.model.trained_range().get(name, ())
        ]
        ranges.append((min(*ends, *inherited), max(*ends, *inherited)))
    return dataclasses.replace(info, value_range=tuple(ranges))


def _held_out_errors(model: Operator, split: DataSplit) -> dict[str, Any] | None:
    """The mean relative L2 error of a rollout over each held-out trajectory that the model has not trained on."""
    if not len(split.held_out):
        return None
    repeats = training_data(model).rows_in(Digests.of(one.numpy() for one in split.held_out))
    if repeats:
        log.warning(
            "%d of the %d held-out trajectories repeat data that the model has trained on, and are not scored.",
            *(len(repeats), len(split.held_out)),
        )
    if not (rows := [row for row in range(len(split.held_out)) if row not in repeats]):
        return None
    device, steps = default_device(), split.held_out.shape[1] - 1
    scores, predict = RolloutScores(model.domain, steps, (), from_first=True), predictor(model, model.domain.grid)
    together = max(1, _BLOCK_VALUES // 8 // split.held_out[0, 0].numel())
    with progress_bar("Scoring", len(rows)) as update:
        for first in range(0, len(rows), together):
            these = rows[first : first + together]
            # `add` also takes a single step from each of its starts, so it is given just the first.
            scores.add(predict, lambda at, these=these: split.held_out[these, at].to(device), range(1), 1)  # type: ignore[misc]
            update(first + together)
    errors = scores.errors()[steps]
    error, persistence = (errors[key] for key in ("error_percent", "no_change_percent"))
    return {
        "error": math.inf if error is None else error / 100,
        "persistence": math.nan if persistence is None else persistence / 100,
        "description": split.description + f", less {len(repeats)} that were trained on" * bool(repeats),
    }
