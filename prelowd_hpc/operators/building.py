"""Building a model from an architecture or a method, with random or stored weights."""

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


def build_operator(spec: ModelSpec, domain: Domain) -> Operator:
    """Build an architecture's model for a domain, with random weights and scales that are not yet fitted."""
    plugin = spec.architecture
    net = plugin.load().build(domain.continued() if plugin.traits.continued else domain, **spec.options)
    model = _as_operator(net, plugin, domain, spec.options, plugin.traits.continued, None)
    model.set_units(spec.scale, spec.predicts, spec.conserve)
    return model


def build_method_model(method: Method, domain: Domain, source: Operator | None, options: dict[str, Any]) -> Operator:
    """Build the model that a method's own `build(domain, source, **options)` defines."""
    if not method.defines("build"):
        raise InputError(f"{method.code.path} asks for a model of its own, and does not define build(domain, source).")
    return _as_operator(method.load().build(domain, source, **options), method, domain, options, False, source)


def _as_operator(
    net: object, plugin: Plugin, domain: Domain, options: dict[str, Any], continued: bool, source: Operator | None
) -> Operator:
    if not isinstance(net, nn.Module):
        raise InputError(f"build of {plugin.name} returned {type(net).__name__}. It must return a torch.nn.Module.")
    if isinstance(net, Operator) and plugin.module:
        return net
    model = ModuleOperator(net, plugin.name, domain, options, continued, source)
    model.plugin = plugin
    if any(map(nn.parameter.is_lazy, net.parameters())):
        with torch.no_grad():
            net.eval()(torch.zeros(1, len(domain.channels), *model.padded_shape(domain.grid)))
        net.train()
    return model


def plugin_of(model: Operator) -> Architecture | Method:
    """The architecture or method that built this model."""
    if isinstance(model.plugin, Architecture | Method):
        return model.plugin
    return Architecture.built_in().get(model.kind) or Method.find(model.kind)


def spec_of(model: Operator) -> ModelSpec | None:
    """The architecture and options that would build this model again, or None if a method built it."""
    plugin = plugin_of(model)
    if not isinstance(plugin, Architecture):
        return None
    return ModelSpec(plugin, model.options, model.scale, model.predicts, conserve=model.conserve)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of a model's state dict. Some libraries put other things there too."""
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def build_with_weights(
    make: Callable[[], Operator], weights: Mapping[str, Tensor] | None, *, built_in: bool
) -> Operator:
    """Build a model and load weights into it, without using up random numbers.

    Args:
        make: Builds the model.
        weights: Its state dict, or None if the caller will set the weights.
        built_in: Whether the weights are known to be all its state, so that no random ones need be drawn.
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
    """Build the same architecture for another domain. Without `weights`, those of the result are arbitrary."""
    spec = spec_of(model)
    assert spec
    return build_with_weights(lambda: build_operator(spec, domain), weights, built_in=bool(spec.architecture.module))
