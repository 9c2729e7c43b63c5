"""From a part to its model."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.operator import ModuleOperator, Operator
from prelowd_hpc.plugins.architecture import Architecture, ModelSpec
from prelowd_hpc.plugins.method import Method
from prelowd_hpc.plugins.plugin import Plugin


def build_operator(blueprint: ModelSpec, domain: Domain) -> Operator:
    """With random weights."""
    part = blueprint.architecture
    net = part.load().build(domain.continued() if part.traits.continued else domain, **blueprint.options)
    model = _as_operator(net, part, domain, blueprint.options, part.traits.continued, None)
    model.set_units(blueprint.scale, blueprint.predicts)
    return model


def build_method_model(method: Method, domain: Domain, source: Operator | None, options: dict[str, Any]) -> Operator:
    """A method's own kind of model."""
    if not method.defines("build"):
        raise InputError(f"{method.code.path} asks for a model of its own, and does not define build(domain, source).")
    return _as_operator(method.load().build(domain, source, **options), method, domain, options, False, source)


def _as_operator(
    net: object, part: Plugin, domain: Domain, options: dict[str, Any], continued: bool, source: Operator | None
) -> Operator:
    if not isinstance(net, nn.Module):
        raise InputError(f"build of {part.name} returned {type(net).__name__}. It must return a torch.nn.Module.")
    if isinstance(net, Operator) and part.module:
        return net
    model = ModuleOperator(net, part.name, domain, options, continued, source)
    model.plugin = part
    if any(map(nn.parameter.is_lazy, net.parameters())):
        with torch.no_grad():
            net.eval()(torch.zeros(1, len(domain.channels), *model.padded_shape(domain.grid)))
        net.train()
    return model


def plugin_of(model: Operator) -> Architecture | Method:
    if isinstance(model.plugin, Architecture | Method):
        return model.plugin
    return Architecture.built_in().get(model.kind) or Method.find(model.kind)


def spec_of(model: Operator) -> ModelSpec | None:
    """Unless it is a method's own model."""
    part = plugin_of(model)
    return ModelSpec(part, model.options, model.scale, model.predicts) if isinstance(part, Architecture) else None


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Some libraries put other things into a state dict."""
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def build_with_weights(
    make: Callable[[], Operator], weights: Mapping[str, Tensor] | None, *, built_in: bool
) -> Operator:
    """The model that `make` builds, with these weights or with any. It uses up no random numbers.

    Only of built-in parts is it known that the weights are all their state, so that none need be drawn.
    """
    with torch.random.fork_rng(devices=[]), torch.device("meta") if built_in else contextlib.nullcontext():
        model = make()
    blank = weights_of(model)
    if weights is None:
        weights = {name: torch.zeros(value.shape, dtype=value.dtype) for name, value in blank.items() if value.is_meta}
    elif {name: value.shape for name, value in weights.items()} != {name: value.shape for name, value in blank.items()}:
        raise InputError(
            f"The stored weights do not fit the {model.kind} that is built now. Name the code that made them."
        )
    as_they_are = built_in or any(value.dtype != blank[name].dtype for name, value in weights.items())
    nn.Module.load_state_dict(model, weights, strict=False, assign=as_they_are)
    return model


def copy_for(model: Operator, domain: Domain, weights: Mapping[str, Tensor] | None = None) -> Operator:
    """An architecture's model for another domain. Without `weights`, its own are arbitrary."""
    blueprint = spec_of(model)
    assert blueprint
    return build_with_weights(
        lambda: build_operator(blueprint, domain), weights, built_in=bool(blueprint.architecture.module)
    )
