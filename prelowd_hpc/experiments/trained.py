"""Telling which trajectories of the user's files a saved model has trained on."""

import logging

import numpy as np

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside.reader import Reader
from prelowd_hpc.io.digests import Digests, hash_snapshots
from prelowd_hpc.operators.model_files import training_data
from prelowd_hpc.operators.operator import Operator

log = logging.getLogger(__name__)


def trained_rows(model: Operator, reader: Reader, times: range) -> list[int]:
    """Find the reader's trajectories that the model, or one of its sources, has trained on.

    Args:
        model: A model from a file. One without a whole record of its training data gets a warning.
        reader: The model's input.
        times: The snapshots that are used. They alone are compared if others are unfit to read, as after a blow-up.
    """
    record = training_data(model)
    if not record.complete:
        log.warning("The model does not record all that it has trained on. Make sure that this data was held out.")
    if not record.datasets:
        return []
    try:
        return record.rows_in(_digests(reader, slice(None)))
    except InputError:
        return record.rows_in(_digests(reader, slice(times.start, times.stop)))


def _digests(reader: Reader, times: slice) -> Digests:
    rows = [np.concatenate([hash_snapshots(block) for block in blocks]) for blocks in reader.trajectories(times)]
    return Digests.from_hashes(rows)
