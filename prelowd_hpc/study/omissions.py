"""What a study asks for and will not get, in words for its user."""

import math
from collections.abc import Iterator

from prelowd_hpc.specs.architecture import SHARED_SETTINGS
from prelowd_hpc.specs.method import Config
from prelowd_hpc.study.cases import Case, cases
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.spacing import is_assumed, steps_of


def omissions(study: Study) -> list[str]:
    """What the grid lists and cannot have, and what its methods cannot do for its fields."""
    notes = []
    for case in cases(study):
        if len(case.configs) < len(study.grid.configs):
            notes.append(
                f"Only {' and '.join(config.name for config in case.configs)} can run where {case.first_obstacle}."
            )
        if (
            case.uses_architecture
            and case.domain.vectors
            and case.domain.dims > 1
            and case.model.options.get("share_axes")
        ):
            notes.append(
                f"On {case.name}, one set of weights for all axes cannot tell a vector's component along an axis from "
                "one across it. Set model.share_axes to false."
            )
        notes += _ignored(case)
        limits: dict[str, list[str]] = {}
        for config in case.configs:
            for caution in dict.fromkeys(_cautions(case, config)):
                limits.setdefault(caution, []).append(config.name)
        notes += [f"On {case.name}, {', '.join(names)} {caution}" for caution, names in limits.items()]
    return list(dict.fromkeys(notes))


def _cautions(case: Case, config: Config) -> Iterator[str]:
    method, domain = config.method, case.domain
    is_open = case.family.vectors is None and not (domain.vectors or case.family.facts.channels)
    if method.facts.vectors and is_open and len(domain.predicted) > 1 and domain.dims > 1:
        yield "will take every channel for a scalar. List the dataset's `vectors`, or write `vectors: []` for none."
    for one in case.terms if method.pretrains else [case] * method.facts.source:
        if one.source_domain:
            yield from method.cautions(one.source_domain, case.domain)
        if method.pretrains and is_assumed(one):
            yield (
                "will take the source and the target to have one spacing, though their sizes differ. If they have "
                "not, state the `spacing` of both."
            )
    if method.pretrains and case.test and case.test[0].grid != case.target.grid:
        yield "will take the test files for a domain of another size, with the target's spacing."
    if method.facts.source and not method.pretrains and case.source:
        ours, theirs = steps_of(case.target), steps_of(case.source)
        if ours.knows_dt == theirs.knows_dt and not math.isclose(ours.dt, theirs.dt):
            yield "will start from a model of another time step than the target's. R0 and R1 allow for that."


def _ignored(case: Case) -> list[str]:
    """Keys of `model` that look as if they reached the user's `build`."""
    part, model = case.model.architecture, case.study.model
    return [
        f"model.{key} has no effect on {part.name}. Set model.options.{key}."
        for key in SHARED_SETTINGS
        if key in part.signature.names and key not in (*part.facts.settings, *model.options)
        if f"model.{key}" in case.swept or getattr(model, key) != type(model).model_fields[key].default
    ]
