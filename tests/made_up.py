"""Workspaces whose results are written by the test, so that it knows what the tables must say."""

import csv
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from helpers import tiny

from prelowd_hpc.io.records import write_record

TWO_FIELDS = "datasets=[{name: pond, target: {path: pond.npy, axes: ntcxy}, validation: 2, channels: [h, hu]%s}]"
_RECORD = {
    "steps": 20,
    "stopped_when_stalled": False,
    "trainable_parameters": 100,
    "train_seconds": 1.0,
    "wall_seconds": 2.0,
    "weight_change": {},
    **dict.fromkeys(("precision", "compile", "device", "device_name", "threads", "code"), "one"),
}


def entry(steps, still=50, exploded_at=None, **fields):
    """Errors in percent by step, of the whole and of named fields, as `Tally.entry` would store them."""
    stills = [still] * len(steps)
    lines = [[error and error / 100 for error in line] for line in fields.values() or [steps]]
    relative = {"model": lines, "no_change": [[still / 100] * len(steps)] * len(lines)}
    return {
        "error_percent": None if None in steps else float(np.mean(steps)),
        "diverged": exploded_at is not None,
        "exploded_at": exploded_at,
        "by_step_percent": steps,
        "no_change_percent": still,
        "no_change_by_step_percent": stills,
        "scored_with": ["nrmse"],
        "metrics": {"nrmse": relative},
    }


def made_up(errors, *overrides):
    """The tiny study with rollouts of 2 in out/. `errors(run, exam, length)` gives an entry, or None for no result."""
    np.save("pond.npy", np.random.default_rng(0).uniform(1, 2, (8, 7, 2, 12, 12)))
    workspace = tiny("out", "evaluation.rollout=2", *overrides)
    workspace.remember([])
    for run in workspace.runs:
        found = {
            eval_spec.key(length): errors(run, eval_spec, length) for eval_spec in run.eval_specs for length in (1, 2)
        }
        if all(found.values()):
            write_record(workspace.folder(run) / "result.json", _RECORD | {"id": run.id, "errors": found})
            (workspace.folder(run) / "model.safetensors").touch()
    return workspace


def unpadded(markdown):
    """Without the spaces that align the columns."""
    return re.sub(" +", " ", markdown)


def rows(name, root="out", **where):
    with Path(root, "tables", f"{name}.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if all(row[key] == str(value) for key, value in where.items())]


class Page(HTMLParser):
    def __init__(self, root):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((Path(root) / "report" / "index.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + " "
