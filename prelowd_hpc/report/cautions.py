"""What a reader must know before trusting a study's figures. `scores` are those of `Results`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from prelowd_hpc.errors import counted
from prelowd_hpc.plugins.method import Diagnosis, MethodConfig
from prelowd_hpc.report.claims import LEAST_EPOCHS
from prelowd_hpc.report.entries import WHOLE
from prelowd_hpc.report.means import VALIDATION


def exploded(scores: pd.DataFrame, total: int) -> Iterator[str]:
    if not (runs := scores[scores["diverged"]].sort_values("exploded_at", kind="stable").drop_duplicates("id")).empty:
        first = runs.iloc[0]
        step = "" if pd.isna(first["exploded_at"]) else f" at step {first['exploded_at']:.0f}"
        yield (
            f"The rollout exploded in {len(runs):,} of {counted(total, 'run')}, such as {first['id']}{step} on the "
            f"{first['split']} set. The tables mark them with !!."
            + " Training with training.unroll or training.noise may prevent it."
            * bool(runs["epochs"].notna().any())
        )


def verdicts(scores: pd.DataFrame, configs: Mapping[str, MethodConfig], case: list[str]) -> Iterator[Diagnosis]:
    """On the share of a step's change that a model explains, at a dataset's best point of the sweep."""
    own = [name for name, config in configs.items() if config.method.pretrains]
    steps = scores[scores["config"].isin(own) & (scores["rollout"] == 1) & (scores["split"] == VALIDATION)]
    for (dataset, name), rows in steps[steps["still"] > 0].groupby(["dataset", "config"], sort=False):
        fields = rows[rows["channel"] != WHOLE] if (rows["channel"] != WHOLE).any() else rows
        means = fields.fillna({"ours": math.inf}).groupby([*case, "channel"], dropna=False)[["ours", "still"]].mean()
        shares = (1 - means["ours"] / means["still"]).rename("share").reset_index().sort_values("share")
        best = shares.drop_duplicates(case).iloc[-1]
        config, several = configs[str(name)], fields["channel"].nunique() > 1
        if found := config.method.verdict(config, best["share"], best["channel"] if several else None):
            yield found._replace(words=f"On {dataset}, {found.words}")


def without_fields(scores: pd.DataFrame, channels: Mapping[str, Sequence[str]]) -> Iterator[str]:
    several = scores[scores["dataset"].isin([name for name, names in channels.items() if len(names) > 1])]
    if lacking := set(several["id"]) - set(several.loc[several["channel"] != WHOLE, "id"]):
        yield (
            f"An earlier release scored {counted(len(lacking), 'run')} on all channels together, which can hide a "
            "bad field. List evaluation.metrics, as in [nrmse, vrmse], and run the study again: that scores each "
            "field without training."
        )


def mixed(records: list[dict[str, Any]], case: list[str]) -> Iterator[str]:
    trained = [] if "training.precision" in case else [record for record in records if record["steps"]]
    for key, plural, among in (("precision", "precisions", trained), ("code", "versions of the code", records)):
        counts = Counter(value for record in among for value in record[key].split("+"))
        if len(counts) > 1:
            listed = ", ".join(f"{value} ({count} runs)" for value, count in counts.most_common())
            yield f"The tables mix {plural}: {listed}. See the `{key}` column of results.csv."


def undertrained(runs: pd.DataFrame) -> Iterator[str]:
    if not (short := runs[(runs["epochs"] < LEAST_EPOCHS) & (runs["rollout"] == 1)]).empty:
        yield (
            f"{len(short):,} runs with {short['samples'].min():,} or more samples saw their data less than twice. "
            "Their errors show the limit on steps, and not what more samples are worth."
        )
