"""The model that a run starts from, as its method prepares it; and the models that finished tasks have left."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from prelowd_hpc.config.settings import Conflict
from prelowd_hpc.data.digests import Digests, TrainingData
from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.loading.leaks import seed_digests
from prelowd_hpc.models.building import copy_for, weights_of
from prelowd_hpc.models.files import check_storable, load_with_history, set_training_data, training_data
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.models.start import Checkpoint, Source, Start
from prelowd_hpc.specs.code import Code
from prelowd_hpc.specs.method import Fit
from prelowd_hpc.storage.files import set_aside
from prelowd_hpc.study.domains import saved_domain
from prelowd_hpc.study.tasks import Generation, Run
from prelowd_hpc.training.batches import training_indices


def initial_model(run: Run, sources: Sequence[Operator], trajectories: Tensor, checkpoint: Checkpoint) -> Operator:
    """On the CPU, with just the weights that the run trains left to need gradients."""
    config, method = run.config, run.config.method
    models = sources if run.fits else [_as_source_of(run, source) for source in sources]
    fits = run.fits or [Fit.plain(run.domain.dims)] * len(sources)
    domains = [parent.domain or model.domain for parent, model in zip(run.parents, models, strict=True)]
    given = tuple(map(Source, models, fits, domains))
    start = Start(run.domain, trajectories, given, run.model, config, run.seed, checkpoint)
    record = _training_data(run, sources, trajectories)  # before a method can change the samples
    function = "pretrain" if run.stage == "pretrain" and method.pretrains else "prepare"
    model = getattr(method.load(), function)(start, **config.options)
    if not isinstance(model, Operator):
        raise InputError(
            f"{function} of {method.name} returned {type(model).__name__}. It must return start.new(), "
            "start.moved(), or start.own() for a model that its own build(domain, source) makes."
        )
    set_training_data(model, record)
    # Find out now, and not after the training, whether it could be loaded again.
    return check_storable(model) if method.digest or run.model.architecture.digest else model


def _training_data(run: Run, sources: Sequence[Operator], trajectories: Tensor) -> TrainingData:
    """Sources of a lower dimension are left out: no model that descends from this one can be given their data."""
    own = [Digests.of(one.numpy() for one in trajectories)] if run.samples else []
    if own and isinstance(run.data, Generation):
        rows = training_indices(run.data.samples - run.reserved, run.held_out, run.samples, run.seed)
        own.append(seed_digests(run.data, rows))
    inherited = (training_data(source) for source in sources if source.domain.dims == run.domain.dims)
    return sum(inherited, TrainingData(tuple(own)))


def _as_source_of(run: Run, source: Operator) -> Operator:
    """With the study's words for its channels, which may be others than when it was saved."""
    saved, target = source.domain, run.domain
    domain = run.parent.domain if isinstance(run.parent, Run) else saved_domain(saved, target)
    if domain is None:
        raise InputError(
            f"The saved model is {saved.dims}D with {len(saved.channels)} channels, and the target {target.dims}D "
            f"with {len(target.channels)}. Pick the model's fields with `fields`."
        )
    try:
        run.config.method.check(run.config, domain, target)  # the authors' files could not be checked earlier
    except Conflict as conflict:
        raise InputError(" ".join(str(conflict).splitlines())) from None
    return source if domain == saved else copy_for(source, domain, weights_of(source))


def code_of(run: Run) -> list[Code]:
    """The user's files that the study names for this run."""
    return [part.code for part in (run.model.architecture, run.config.method) if part.digest]


def trained_model(path: Path, task_id: str, code: list[Code]) -> tuple[Operator, dict[str, Any]]:
    """A task's saved model and record. A damaged file is set aside, so that it is made again."""
    try:
        model, record = load_with_history(path, code)
        if record.get("id") != task_id:
            raise DamagedError(f"{path} holds the model of another task.")
    except DamagedError:
        set_aside(path)
        raise
    return model, record
