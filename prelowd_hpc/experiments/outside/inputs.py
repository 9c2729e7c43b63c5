"""Arrays that a model reads and does not predict: a number per trajectory, or a map that does not change in time."""

from collections.abc import Mapping, Sequence

import numpy as np

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside.axes import SPACE
from prelowd_hpc.experiments.outside.opened import Array, Opened, picked
from prelowd_hpc.experiments.outside.stack import Stack, Variable, check_numeric


def find(file: Opened, names: Sequence[str], given: Mapping[str, float]) -> dict[str, Array]:
    """Those of the names that are given a value, or that the file has as an array or as an attribute."""
    found: dict[str, Array] = {}
    for name in names:
        paths = [path for path in (name, f"scalars/{name}") if path in file.arrays]
        if name in given:
            found[name] = np.asarray(given[name])
        elif paths:
            found[name] = file.arrays[paths[0]]
        elif file.hdf5 and name in file.hdf5.attrs:
            found[name] = np.asarray(file.hdf5.attrs[name])
        elif (whole := file.arrays.get(name[:-2])) is not None and name[-2:] in [f"_{axis}" for axis in SPACE]:
            last = len(whole.shape) - 1  # a component of a vector
            found |= {name: picked(whole, {last: SPACE.index(name[-1])})} if last > 0 else {}
    return found


def with_inputs(
    stack: Stack, inputs: Mapping[str, Array], named: Mapping[str, tuple[str, ...]], count: int, before: int
) -> Stack:
    """As further channels. The file has `count` trajectories, of which `before` precede the stack's."""
    main, variables = stack.fields[0], list(stack.fields)
    space = "".join(axis for axis in main.axes if axis in SPACE)
    for name, array in inputs.items():
        check_numeric(f"{stack.where} ({name})", array)
        letters = dict(zip(main.labels, main.axes, strict=False))
        if (own := named.get(name)) and set(own) <= set(letters) and count == stack.sizes["n"]:
            variables.append(Variable(name, array, "".join(map(letters.__getitem__, own))))
            continue
        if array.shape in ((), (1,), (count,), (count, 1)):
            values = np.broadcast_to(np.ravel(array[()]), count)[before : before + stack.sizes["n"]]
            variables.append(Variable(name, values, "n"))
            continue
        sizes = stack.sizes | {"c": 1}
        orders = [space, *(["n" + space, main.axes.replace("c", "")] if count == stack.sizes["n"] else [])]
        order = next((one for one in orders if tuple(sizes[axis] for axis in one) == array.shape), None)
        if order is None:
            grid = tuple(sizes[axis] for axis in space)
            raise InputError(
                f"{stack.where}: {name} has shape {array.shape}. A parameter is one number, or one for each of the "
                f"{count} trajectories; a static field is {grid}, or {(count, *grid)}."
                + f" Name a vector's components one by one: {name}_x, {name}_y."
                * (array.shape[-1] == len(space) > 1)
            )
        variables.append(Variable(name, array, order))
    return Stack(stack.where, variables, stack.sizes) if inputs else stack
