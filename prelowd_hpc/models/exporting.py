"""A model as a program of `torch.export`, which is checked in a process that cannot import this package."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from prelowd_hpc.errors import InputError, PrelowdError
from prelowd_hpc.models.edges import per_channel
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.storage.files import atomic

_TOLERANCE = 1e-4  # of the largest value
_RUN = """
import sys
sys.modules["prelowd_hpc"] = None
import torch
step = torch.export.load(sys.argv[1]).module()
torch.save([step(u).detach() for u in torch.load(sys.argv[2])], sys.argv[2])
"""


def export(model: Operator, grid: Sequence[int], path: Path) -> float:
    """Returns how far the program's output lies from the model's, as a share of the largest value."""
    model = model.float().eval().requires_grad_(False)
    example, *trials = (_field(model, grid, batch) for batch in (2, 1, 3))
    expected = [model(u) for u in trials]
    try:
        program = torch.export.export(model, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"torch.export cannot follow this model's code, so nothing was written: {reason}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's folders
    with tempfile.TemporaryDirectory() as folder:
        draft, fields = Path(folder, "model.pt2"), Path(folder, "fields.pt")
        torch.export.save(program, draft)
        torch.save(trials, fields)
        done = subprocess.run([sys.executable, "-c", _RUN, draft, fields], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise PrelowdError(
                f"The exported program fails, so it was not kept: {done.stderr.strip().splitlines()[-1]}"
            )
        pairs = zip(torch.load(fields), expected, strict=True)
        difference = max(((ours - theirs).abs().max() / theirs.abs().max()).item() for ours, theirs in pairs)
        if not difference <= _TOLERANCE:
            raise PrelowdError(f"The exported program differs from the model by {difference:.2g}, so it was not kept.")
        with atomic(path) as temporary:
            temporary.write_bytes(draft.read_bytes())
    return difference


def _field(model: Operator, grid: Sequence[int], batch: int) -> torch.Tensor:
    """Of about the size that the model knows."""
    u = 0.1 * torch.randn(batch, len(model.domain.channels), *grid, generator=torch.Generator().manual_seed(batch))
    offset, unit = model.usual_values()
    return per_channel(offset, u) + per_channel(unit, u) * u
