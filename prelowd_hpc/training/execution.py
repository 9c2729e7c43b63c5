"""How a run executes: precision, compilation, and the size of the pieces that a batch is cut into."""

import math
from dataclasses import dataclass

import torch

from prelowd_hpc.errors import InputError
from prelowd_hpc.models.operator import Form
from prelowd_hpc.study.cost import work
from prelowd_hpc.study.tasks import Generation, Run
from prelowd_hpc.training.machine import device_name, has_units_for

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# On a CPU the first compilation takes up to a minute, and saves about a sixth of a step that is not done in blocks.
_FLOPS_WORTH_COMPILING = 1e14


@dataclass(frozen=True)
class Execution:
    device: torch.device
    precision: str
    compile: bool
    may_fall_back: bool  # from compiled to eager


def choose(run: Run, device: torch.device) -> Execution:
    """Resolve `auto` from the settings and the hardware alone, so that a run repeats exactly."""
    on_gpu, training = device.type == "cuda", run.training
    precision = training.precision
    if precision == "auto" and not _is_known_to_bear_half(run):
        precision = "fp32"
    elif precision == "auto":
        precision = "fp16" if on_gpu else "bf16" if has_units_for("bf16", device) else "fp32"
    elif precision == "bf16" and on_gpu and not has_units_for("bf16", device):
        raise InputError(f"{device_name(device)} has no bf16. Set training.precision to fp16 or auto.")
    if training.compile == "auto":
        gains = run.data.dims > 1 and form_for(device, precision) != "blocks"
        pays = on_gpu or (gains and work(run) > _FLOPS_WORTH_COMPILING)
        return Execution(device, precision, pays, may_fall_back=True)
    return Execution(device, precision, training.compile, may_fall_back=False)


def form_for(device: torch.device, precision: str = "fp32", *, compiled: bool = False) -> Form:
    """Blocks suit a CPU's cache. Compiled code fuses by itself."""
    if precision != "fp32":
        return "half"
    return "blocks" if device.type == "cpu" and not compiled else "plain"


def _is_known_to_bear_half(run: Run) -> bool:
    """Half precision was measured on the paper's recipe. Other data may overflow fp16, or ask for lower errors."""
    papers_data = isinstance(run.data, Generation) and run.data.pde in ("diffusion", "advection")
    return papers_data and run.training.schedule == "plateau" and run.split is None and run.model.kind == "ffno"


def piece_size(footprint: int, device: torch.device) -> int:
    """Samples to take at once: on a CPU as many as keep a layer in cache, on a GPU as many as keep it busy."""
    values = 2**26 if device.type == "cuda" else 2**19 * max(4, torch.get_num_threads())
    return 2 ** max(0, int(math.log2(values / footprint)))
