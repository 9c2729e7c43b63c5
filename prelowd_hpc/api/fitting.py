"""What `train` and `discover` share: their options, the data that is held out, and the call of the training loop."""

import copy
import dataclasses
import inspect
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.errors import InputError
from prelowd_hpc.evaluation.rollouts import RolloutScores, predictor
from prelowd_hpc.hardware.devices import default_device, exact_float32
from prelowd_hpc.io.axes import Expected
from prelowd_hpc.io.digests import Digests
from prelowd_hpc.io.read import read
from prelowd_hpc.io.trajectories import Trajectories
from prelowd_hpc.operators.model_files import training_data
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.progress import progress_bar
from prelowd_hpc.settings.validation import S, did_you_mean, validate
from prelowd_hpc.settings.yaml_file import Document
from prelowd_hpc.training.execution import choose_execution
from prelowd_hpc.training.fit import Fit, FitHooks, FitSpec, FitState, isolated_randomness

log = logging.getLogger(__name__)

READ_OPTIONS = tuple(name for name in inspect.signature(read).parameters if name not in ("source", "expected"))
_HELD_OUT_ONE_IN = 5  # trajectories, or snapshots where there are fewer trajectories than this
_MOST_HELD_OUT = 64  # trajectories, by default


class Options:
    """The keyword arguments of a call, sorted into those of `read` and those of some classes of settings.

    Args:
        function: The name of the function that was called, for messages.
        given: Its keyword arguments.
        *schemas: The classes whose fields it takes.
    """

    def __init__(self, function: str, given: Mapping[str, Any], *schemas: type[Any]) -> None:
        self.function, self._given = function, given
        valid = [*(name for schema in schemas for name in schema.model_fields), *READ_OPTIONS]
        for name in given:
            if name not in valid:
                raise InputError(f"{function} has no option {name!r}. {did_you_mean(name, valid)}")

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def settings(self, schema: type[S], **defaults: Any) -> S:
        """Validate the options that belong to this class. `defaults` stand in for those that were not given."""
        own = {name: value for name, value in self._given.items() if name in schema.model_fields}
        return validate(schema, Document(defaults | own, {(): self.function}))

    def trajectories(self, data: Any, like: Operator | Trajectories | None = None) -> Trajectories:
        """Read data with these options, in the field names, units and offsets of `like`."""
        options = {name: value for name, value in self._given.items() if name in READ_OPTIONS}
        expected = dataclasses.replace(Expected.of(like.domain), dims=None) if like else None
        found = Trajectories.of(read(data, expected=expected, **options), like=like)
        for decision in found.decisions:
            log.info("%s", decision)
        return found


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
    values, (count, snapshots) = torch.from_numpy(data.read()), data.shape[:2]
    if validation is None and count < _HELD_OUT_ONE_IN and snapshots > 2:
        steps = math.ceil((snapshots - 1) / _HELD_OUT_ONE_IN)
        # The held-out rollout starts from the last snapshot of the training data, which it is not scored on.
        return DataSplit(values[:, :-steps], values[:, -steps - 1 :], f"the last {steps} of {snapshots} snapshots")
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
        return DataSplit(values, torch.from_numpy(other.read()), "the validation data")
    if not isinstance(validation, int | np.integer) or not 0 <= validation < count:
        raise InputError(
            f"{options.function}: validation is {validation!r}. Give a number of trajectories from 0 to {count - 1}, "
            "or other data."
        )
    kept = count - int(validation)
    return DataSplit(values[:kept], values[kept:], f"the last {validation} of {count} trajectories")


def source_copy(model: Any, function: str) -> Operator:
    """A copy of the user's `model=` to go on from, so that theirs stays as it is."""
    if not isinstance(model, Operator):
        raise InputError(
            f"{function}: model is a {type(model).__name__}. Give one that pl.train, pl.discover or pl.load_model "
            "returned, or a pl.FFNO."
        )
    source = copy.deepcopy(model).cpu().float()
    source.adds_offsets = False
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
        model.data_info = data.info.with_range_of(split.training)
        model.held_out = _held_out_errors(model.to(device), split)
    model.adds_offsets = True
    return model.cpu().eval().requires_grad_(True)


def _held_out_errors(model: Operator, split: DataSplit) -> dict[str, Any] | None:
    """The mean relative L2 error of a rollout over each held-out trajectory that the model has not trained on."""
    if not len(split.held_out):
        return None
    repeats = training_data(model).rows_in(Digests.of(split.held_out.numpy()))
    if repeats:
        log.warning(
            "%d of the %d held-out trajectories repeat data that the model has trained on, and are not scored.",
            *(len(repeats), len(split.held_out)),
        )
    if not (rows := [row for row in range(len(split.held_out)) if row not in repeats]):
        return None
    device, steps = default_device(), split.held_out.shape[1] - 1
    scores, predict = RolloutScores(model.domain, steps, (), from_first=True), predictor(model, model.domain.grid)
    for row in rows:
        trajectory = split.held_out[row : row + 1].to(device)
        scores.add(predict, lambda times, u=trajectory: u[:, times], range(steps), steps)  # type: ignore[misc]
    errors = scores.errors()[steps]
    error, persistence = (errors[key] for key in ("error_percent", "no_change_percent"))
    return {
        "error": math.inf if error is None else error / 100,
        "persistence": math.nan if persistence is None else persistence / 100,
        "description": split.description + f", less {len(repeats)} that were trained on" * bool(repeats),
    }
