"""What a method's `prepare` is given, and the models that it can start from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.data_info import DataInfo
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.building import build_method_model, build_operator
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.operators.scaling import fit_scales, shrink_last_layer
from prelowd_hpc.operators.transfer import freeze, transfer_weights
from prelowd_hpc.plugins.architecture import GROUPS, ModelSpec
from prelowd_hpc.plugins.method import GridScaling, MethodConfig


class SourceModel(NamedTuple):
    """A pretrained model, with how its grid compares to the target's and its domain in the target's channel names."""

    model: Operator
    fit: GridScaling
    domain: Domain  # the model's, in the study's words for its channels


class Checkpoint(NamedTuple):
    """Lets a method whose `prepare` or `pretrain` takes long save its progress, and resume after a stop."""

    saved: tuple[dict[str, Tensor], dict[str, Any]] = ({}, {})  # what it last offered, if it was stopped after that
    # Call it often, with the share that is done, and tensors and JSON to go on from. It raises when the run must stop.
    offer: Callable[[float, dict[str, Tensor], dict[str, Any]], None] = lambda share, tensors, about: None


@dataclass(frozen=True)
class MethodContext:
    """The first argument of a method's `prepare` and `pretrain`.

    The method returns one of `new`, `moved` or `own`, changed as it likes. The weights that need gradients then train.

    Attributes:
        domain: The target's channels, grid and boundary conditions.
        trajectories: The training data, (samples, snapshots, channels, *grid).
        sources: The pretrained models. There are several only where an equation's terms are learned apart.
        seed: For the method's own randomness.
        checkpoint: For a method that takes long, to save its progress and resume.
        info: The spacing, time step, units and offsets of the trajectories, as far as they are known.
    """

    domain: Domain
    trajectories: Tensor  # the run's samples: (samples, snapshots, channels, *grid)
    sources: tuple[SourceModel, ...]  # several only for a method with `pretrain`, on a dataset with `rates`
    _spec: ModelSpec
    _config: MethodConfig
    seed: int = 0
    checkpoint: Checkpoint = Checkpoint()  # noqa: RUF009 (it is immutable)
    info: DataInfo = DataInfo()  # noqa: RUF009 (it is immutable)

    @property
    def source(self) -> Operator | None:
        """The first pretrained model, or None if the method has none."""
        return self.sources[0].model if self.sources else None

    def new(self) -> Operator:
        """The chosen architecture with random weights, normalised to the training data."""
        model = self.unfitted(self.domain)
        fit_scales(model, self.trajectories)
        if model.predicts == "change" and len(self.trajectories):
            shrink_last_layer(model, self.trajectories[0, :1])
        return model

    def unfitted(self, domain: Domain) -> Operator:
        """The chosen architecture for this domain, with random weights and no normalisation yet."""
        return build_operator(self._spec, domain)

    def moved(self) -> Operator:
        """The source's weights, copied to the target's dimension.

        Groups that the configuration leaves out are frozen.
        """
        if self.source is None:
            raise InputError(f"{self._config.name} asks for the source's weights, but its traits say `source: False`.")
        model = transfer_weights(self.source, self._spec, self.domain)
        fit_scales(model, self.trajectories, only_unfitted=True)
        trains = self._config.variant.trains
        freeze(model, trains if trains or self._config.method.traits.custom else GROUPS)
        return model

    def own(self, **options: Any) -> Operator:
        """What the method's `build(domain, source, **options)` returns. The options are stored, as JSON."""
        return build_method_model(self._config.method, self.domain, self.source, options)
