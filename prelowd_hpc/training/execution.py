"""How a fit executes: its precision, and whether it is compiled."""

from dataclasses import dataclass

import torch

from prelowd_hpc import kernels
from prelowd_hpc.errors import InputError
from prelowd_hpc.hardware.devices import device_name, supports_precision
from prelowd_hpc.operators.fast_paths import form_for
from prelowd_hpc.training.settings import Training

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# On a CPU the first compilation takes up to a minute, and saves about a sixth of a step without the kernels.
_FLOPS_WORTH_COMPILING = 1e14


@dataclass(frozen=True)
class Execution:
    """Where and how the steps run."""

    device: torch.device
    precision: str
    compile: bool
    may_fall_back: bool  # from compiled to eager
    shrink: int = 1  # what the pieces of a batch are divided by


def choose_execution(
    training: Training, device: torch.device, dims: int, operations: float, allow_half: bool = False
) -> Execution:
    """Resolve `auto` from the settings and the hardware alone, so that a fit repeats exactly.

    Args:
        training: Has the `precision` and `compile` that were asked for.
        device: Where the fit runs.
        dims: The number of space dimensions.
        operations: The floating-point operations of the whole fit, which must repay a compilation.
        allow_half: Whether `precision: auto` may take half precision.
    """
    on_gpu, precision = device.type == "cuda", training.precision
    if precision == "auto" and not allow_half:
        precision = "fp32"
    elif precision == "auto":
        precision = "fp16" if on_gpu else "bf16" if _gains_from_bf16(device) else "fp32"
    elif precision == "bf16" and on_gpu and not supports_precision("bf16", device):
        raise InputError(f"{device_name(device)} has no bf16. Set training.precision to fp16 or auto.")
    if training.compile == "auto":
        gains = dims > 1 and form_for(device, precision) != "native"
        pays = on_gpu or (gains and operations > _FLOPS_WORTH_COMPILING)
        return Execution(device, precision, pays, may_fall_back=True)
    return Execution(device, precision, training.compile, may_fall_back=False)


def _gains_from_bf16(device: torch.device) -> bool:
    """The kernels in fp32 are as fast as torch in bf16, so only their own products in bf16 gain on them."""
    return supports_precision("bf16", device) and (kernels.has_bf16() or not kernels.library())
