"""Which trajectories of some data a model has trained on, and so must not be scored on."""

import logging
import math

import numpy as np

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.digests import Digests, hash_snapshots
from prelowd_hpc.io.trajectories import Trajectories, cut
from prelowd_hpc.operators.model_files import training_data
from prelowd_hpc.operators.operator import Operator

log = logging.getLogger(__name__)

_BLOCK_VALUES = 2**21


def trained_rows(model: Operator, data: Trajectories, rows: range, used: range) -> list[int]:
    """Find those of `rows` that the model, or one of its sources, has trained on. This reads all of them once.

    Args:
        model: One without a whole record of its training data gets a warning.
        data: In the model's units. A grid that is a multiple of the model's is thinned as `space_stride` does it.
        rows: The trajectories to look at.
        used: The snapshots that are scored. They alone are compared if others are unfit to read, as after a blow-up.
    """
    record, grid = training_data(model), data.domain.grid
    if not record.complete:
        log.warning("The model does not record all that it has trained on. Make sure that this data was held out.")
    if not record.datasets or len(grid) != model.domain.dims:
        return []
    pairs = zip(grid, model.domain.grid or grid, strict=True)
    points = [slice(None, None, 1 if cells % own else cells // own) for cells, own in pairs]
    try:
        digests = _digests(data, rows, range(data.shape[1]), points)
    except InputError:
        digests = _digests(data, rows, used, points)
    return [rows[place] for place in record.rows_in(digests)]


def _digests(data: Trajectories, rows: range, times: range, points: list[slice]) -> Digests:
    hashes, room = np.empty((len(rows), len(times)), np.uint64), max(1, _BLOCK_VALUES // math.prod(data.shape[2:]))
    for places in cut(range(len(rows)), max(1, room // len(times))):
        for steps in cut(range(len(times)), room):
            block = data.read(rows[places.start : places.stop], times[steps.start : steps.stop])
            hashes[np.ix_(places, steps)] = [hash_snapshots(one[(..., *points)]) for one in block]
    return Digests.from_hashes(hashes)
