"""What every function of the Python interface does with its `data`, its `model` and its keyword options."""

import contextlib
import dataclasses
import inspect
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.axes import Expected
from prelowd_hpc.io.read import read
from prelowd_hpc.io.trajectories import Trajectories
from prelowd_hpc.numerics.domain import default_names
from prelowd_hpc.operators.model_files import load_model
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.settings.validation import S, did_you_mean, validate
from prelowd_hpc.settings.yaml_file import Document

log = logging.getLogger(__name__)

READ_OPTIONS = tuple(name for name in inspect.signature(read).parameters if name not in ("source", "expected"))
DATA_OPTIONS = (*READ_OPTIONS, "mapping", "offset")


class Options:
    """The keyword arguments of a call, sorted into those on its data and those of some classes of settings.

    Args:
        function: The name of the function that was called, for messages.
        given: Its keyword arguments.
        *schemas: The classes whose fields it takes.
    """

    def __init__(self, function: str, given: Mapping[str, Any], *schemas: type[Any]) -> None:
        self.function, self._given = function, given
        valid = [*(name for schema in schemas for name in schema.model_fields), *DATA_OPTIONS]
        for name in given:
            if name not in valid:
                hint = did_you_mean(name, [one for one in valid if one not in ("kind", "file")])  # those are `method`
                raise InputError(f"{function} has no option {name!r}. {hint}")

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def settings(self, schema: type[S], **defaults: Any) -> S:
        """Validate the options that belong to this class. `defaults` stand in for those that were not given."""
        own = {name: value for name, value in self._given.items() if name in schema.model_fields}
        return validate(schema, Document(defaults | own, {(): self.function}))

    def trajectories(
        self,
        data: Any,
        like: Operator | Trajectories | None = None,
        *,
        training: bool = True,
        quiet: bool = False,
        centre: bool = False,
    ) -> Trajectories:
        """Read data with these options, lazily, and put it on the models' grid.

        Args:
            data: Anything that `read` takes. Trajectories are handed through.
            like: Whose field names, units and offsets the result is to have.
            training: Whether the data must be fit to train on. Otherwise it is a start or a truth.
            quiet: Whether to leave what was decided out of the log, for a caller that prints it.
            centre: Whether to subtract its mean from a field that stays far from zero, unless an `offset` is given.
        """
        if isinstance(data, Trajectories):
            return data
        mapping, offset = self._given.get("mapping"), self._given.get("offset")
        if not (mapping is None or mapping == "order" or isinstance(mapping, Mapping)):
            raise InputError(
                f"{self.function}: mapping is {mapping!r}. Give the data's name for each of the model's fields, as in "
                '{"p": "pressure"}, or "order".'
            )
        if mapping and like is None:
            raise InputError(f"{self.function}: a mapping of fields needs a model to map them to. Leave it out.")
        # A model that does not know its grid has seen values in their stored order, and is given them so.
        as_stored = like is not None and like.data_info is None and not training
        if as_stored and like and like.domain.predicted == default_names(len(like.domain.predicted)):
            mapping = mapping or ("order" if len(like.domain.predicted) > 1 else None)
        found = Trajectories.of(
            self._dataset(data, like, mapping, as_stored),
            like=like,
            mapping=mapping,
            offsets=("centre" if centre else "auto") if offset is None else offset,
            regrid=not as_stored,
            training=training,
        )
        for decision in () if quiet else found.decisions:
            log.info("%s", decision)
        return found

    def _dataset(self, data: Any, like: Operator | Trajectories | None, mapping: Any, as_stored: bool) -> xr.Dataset:
        options = {name: value for name, value in self._given.items() if name in READ_OPTIONS}
        if like is None:
            return read(data, **options)
        domain, renamed = like.domain, mapping if isinstance(mapping, Mapping) else {}
        names = tuple(renamed.get(name, name) for name in domain.predicted)
        inputs = tuple(renamed.get(name, name) for name in domain.channels if name not in domain.predicted)
        for name in options.get("parameters") or ():
            if name not in inputs:
                valid = f"It has {', '.join(inputs)}." if inputs else "It has none."
                raise InputError(
                    f"The model has no parameter {name!r}, so its value would change nothing. {valid} Fit one to data "
                    "in which it varies (--inputs), or change an equation's coefficient with `with_coefficient`."
                )
        spacings = np.size(options.get("spacing", ()))
        expected = Expected(spacings if spacings > 1 else domain.dims, (len(names),), (), inputs, as_stored)
        # All fields come first: they are in the data's order, and include the components that vectors gain.
        with contextlib.suppress(InputError):
            if set(names) <= set(dataset := read(data, expected=expected, **options)):
                return dataset
        return read(data, expected=dataclasses.replace(expected, names=names), **options)


def as_operator(model: Any, function: str) -> Operator:
    """The user's `model`, which may be a path or the result of `torch.compile`. `function` is named in the error."""
    model = load_model(os.fspath(model)) if isinstance(model, str | os.PathLike) else getattr(model, "_orig_mod", model)
    if not isinstance(model, Operator):
        raise InputError(
            f"{function}: model is a {type(model).__name__}. Give one that pl.train, pl.discover or pl.load_model "
            "returned, a pl.FFNO, or the path of a saved one."
        )
    return model
