"""A model as a program of `torch.export`, which is checked in a process that cannot import this package."""

import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from prelowd_hpc.errors import InputError, PrelowdError
from prelowd_hpc.io.outputs import OutputFile
from prelowd_hpc.numerics.boundaries import per_channel
from prelowd_hpc.operators.operator import Operator

log = logging.getLogger(__name__)

_aten = torch.ops.aten
_MADE_BESIDE = {
    _aten.empty.memory_format: _aten.new_empty.default,
    _aten.zeros.default: _aten.new_zeros.default,
    _aten.ones.default: _aten.new_ones.default,
    _aten.full.default: _aten.new_full.default,
}
_TOLERANCE = 1e-4  # of the largest value
_RUN = """
import sys
sys.modules["prelowd_hpc"] = None
import torch
step = torch.export.load(sys.argv[1]).module()
torch.save([step(u).detach() for u in torch.load(sys.argv[2])], sys.argv[2])
"""


def export(model: Operator, grid: Sequence[int], out: OutputFile) -> float:
    """Write the model as a program for this grid. It takes float32, or float64 if the model adds offsets.

    Returns:
        How far the program's output lies from the model's, as a share of the largest value less the offsets.
    """
    model = model.float().eval().requires_grad_(False)
    example, *trials = (_field(model, grid, batch) for batch in (2, 1, 3))
    module, shift = model.without_offsets(), per_channel(torch.tensor(model.offsets, dtype=torch.float64), example)
    expected = [module(u) for u in trials]
    step: torch.nn.Module = module
    if model.adds_offsets and any(model.offsets):
        step, example, trials = _WithOffsets(module, shift), example + shift, [u + shift for u in trials]
    else:
        shift = torch.zeros(())
    try:
        program = _for_any_device(_traced(step, example), example)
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
        difference = max(((ours - shift - theirs).abs().max() / theirs.abs().max()).item() for ours, theirs in pairs)
        if not difference <= _TOLERANCE:
            raise PrelowdError(f"The exported program differs from the model by {difference:.2g}, so it was not kept.")
        with out.writing() as temporary:
            temporary.write_bytes(draft.read_bytes())
    return difference


class _WithOffsets(torch.nn.Module):
    """Subtracts the offsets in double precision, in which a small variation about a large mean survives."""

    shift: torch.Tensor

    def __init__(self, step: Operator, shift: torch.Tensor) -> None:
        super().__init__()
        self.step = step
        self.register_buffer("shift", shift)

    def forward(self, u: torch.Tensor) -> torch.Tensor:
        return self.step((u.double() - self.shift).float()).double() + self.shift


def _traced(module: torch.nn.Module, example: torch.Tensor) -> ExportedProgram:
    return torch.export.export(module, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])


def _for_any_device(program: ExportedProgram, example: torch.Tensor) -> ExportedProgram:
    """The same program without a device in its code, so that `.to(device)` moves all of it.

    Tracing turns `torch.arange(n, device=u.device)` into a call that names the CPU. Tensors that are made from nothing
    become buffers here, and those whose size follows the batch are made beside the input.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own, about its own code
        module = program.run_decompositions({}).module(check_guards=False)  # one flat graph, without autocast's regions
    graph = module.graph
    (u,) = graph.find_nodes(op="placeholder")
    for node in list(graph.nodes):
        if node.op == "get_attr":  # a constant is a plain attribute, which `.to` would leave behind
            path, _, name = node.target.rpartition(".")
            if isinstance(value := vars(owner := module.get_submodule(path)).get(name), torch.Tensor):
                delattr(owner, name)
                owner.register_buffer(name, value)
        elif not _names_device(node):
            continue
        elif not node.all_input_nodes:
            module.register_buffer(name := f"made_{node.name}", node.target(*node.args, **node.kwargs))
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.get_attr(name))
            graph.erase_node(node)
        elif node.target in _MADE_BESIDE:
            node.target, node.args = _MADE_BESIDE[node.target], (u, *node.args)
            node.kwargs = {"dtype": node.meta["val"].dtype}
        elif node.target in (_aten.to.device, _aten.to.dtype_layout):
            node.target, node.args, node.kwargs = _aten.to.dtype, (node.args[0], node.meta["val"].dtype), {}
        elif isinstance(node.args[0], Node) and isinstance(node.args[0].meta.get("val"), torch.Tensor):
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "device"}  # it follows that one
    module.recompile()
    program = _traced(module, example)
    for node in program.graph.find_nodes(op="call_function", target=_aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)  # each cast asserts the device that it was traced on
    program.graph_module.recompile()
    if tied := [node for node in program.graph.nodes if _names_device(node)]:
        log.warning(
            "The model calls %s, which stays on the CPU. For another device, pass the loaded program through "
            "torch.export.passes.move_to_device_pass.",
            tied[0].target,
        )
    return program


def _names_device(node: Node) -> bool:
    return any(isinstance(value, torch.device) for value in (*node.args, *node.kwargs.values()))


def _field(model: Operator, grid: Sequence[int], batch: int) -> torch.Tensor:
    """A random input, (batch, channels, *grid), with the training data's mean and a tenth of its standard deviation."""
    u = 0.1 * torch.randn(batch, len(model.domain.channels), *grid, generator=torch.Generator().manual_seed(batch))
    offset, unit = model.usual_values()
    return per_channel(offset, u) + per_channel(unit, u) * u
