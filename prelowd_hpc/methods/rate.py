"""The rate of change is learned on lines, and added up over the target's axes. R1 then fits it to a few samples."""

from typing import Any

from prelowd_hpc.discovery.additive.diagnostics import LineRate, described
from prelowd_hpc.discovery.additive.lift import lift
from prelowd_hpc.discovery.additive.pde import AdditivePDE, AxisBinding, Cross
from prelowd_hpc.discovery.additive.rhs import AxisRHS, RHSConfig
from prelowd_hpc.discovery.additive.search import Search, SearchSettings
from prelowd_hpc.discovery.additive.tuning import Tuning
from prelowd_hpc.hardware.devices import default_device
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.method_context import MethodContext

PRELOWD = {
    "section": "rate",
    "architecture": False,
    "vectors": True,
    "configs": {"R0": {"samples": False, "steps": False, "options": {"cross_width": 0}}, "R1": {"steps": False}},
}


def pretrain(
    start: MethodContext,
    *,
    degree: int,
    width: int,
    substeps: int | str,
    mirror: bool | str,
    conserve: bool,
    effort: float,
) -> AdditivePDE:
    fixed = substeps if isinstance(substeps, int) else 0
    settings = SearchSettings(degree, width, fixed, mirror if isinstance(mirror, bool) else None, conserve, effort)
    return Search(start, default_device(), settings).run()


def prepare(start: MethodContext, *, effort: float, cross_width: int, **of_pretrain: Any) -> AdditivePDE:
    model = lift(start.sources, start.domain)
    if not len(start.trajectories):
        return model.requires_grad_(False).settled()
    return Tuning(model, start, default_device(), effort, cross_width).run()


def build(
    domain: Domain,
    source: None,
    *,
    rates: list[dict[str, Any]],
    uses: list[dict[str, Any]],
    steps: list[int] | None,
    conserved: list[str],
    cross: int | None,
) -> AdditivePDE:
    each = [AxisRHS(RHSConfig.of(form)) for form in rates]
    scheme, across = (steps[0], steps[1]) if steps else None, None if cross is None else Cross(domain, cross)
    return AdditivePDE(domain, each, [AxisBinding(**use) for use in uses], scheme, conserved, across).settled()


def readings(model: AdditivePDE, truth: LineRate | None) -> dict[str, Any]:
    return described(model, truth)
