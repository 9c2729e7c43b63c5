"""Errors by field and by step, from a trained study to its tables and figures."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DATA, invoke, run_in_process, tiny, waves
from made_up import TWO_FIELDS, entry, made_up, rows, unpadded

import prelowd_hpc as pl
from prelowd_hpc.io.records import read_record
from prelowd_hpc.report import drawing, figures, tables
from prelowd_hpc.report.results import Results

FIELDS = ("h", "=$\\hu|")


def trajectories(count, seed):
    u = waves(count, 4, (12, 12), 3, seed)
    u[:, :, 0] += 20
    u[:, :, 2] = np.linspace(0.1, 0.2, count).reshape(-1, 1, 1, 1)
    return u


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("basin"), []
    for seed, role in enumerate(("target", "validation", "test")):
        np.save(folder / f"{role}.npy", trajectories(3, seed))
        files.append(f"{role}: {{path: {folder / role}.npy, axes: ntcxy}}")
    dataset = f"datasets=[{{name: basin, {', '.join(files)}, channels: [h, '{FIELDS[1]}', nu], parameters: [nu]}}]"
    settings = dataset, "grid={configs: C0, seeds: 0}", "model.predicts=change", "model.scale=channels"
    settings += "evaluation={rollout: 3, useful_below: 0.1}", "sweep.training.learning_rate=1e-6,0.02"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        return run_in_process(tiny(folder / "out", *settings)), settings


def rolled(workspace, run, role):
    """The truth, the prediction and persistence: (trajectories, steps, fields, points)."""
    u = np.load(workspace.root.parent / f"{role}.npy")
    model, states = pl.load_model(workspace.folder(run) / "model.safetensors"), [torch.from_numpy(u[:, 0])]
    for _ in range(3):
        states.append(model(states[-1]).detach())
    three = u[:, 1:], np.stack(states[1:], 1), u[:, [0, 0, 0]]
    return [one[:, :, :2].reshape(3, 3, 2, -1).astype(float) for one in three]


def nrmse(prediction, truth):
    return (np.linalg.norm(prediction - truth, axis=3) / np.linalg.norm(truth, axis=3)).mean(0)


def vrmse(prediction, truth):
    return np.sqrt(((prediction - truth) ** 2).mean(3) / truth.var(3, ddof=1)).mean(0)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_steps_and_columns_are_those_of_the_saved_models_predictions(trained, split):
    workspace, prefix = trained[0], "test_" * (split == "test")
    invoke("collate", workspace.root)
    for run in workspace.runs:
        truth, ours, still = rolled(workspace, run, split)
        useful = [np.cumprod((nrmse(u, truth) <= 0.1) & (vrmse(u, truth) <= 0.1), 0) for u in (ours, still)]
        expected = {"nrmse": [nrmse(ours, truth), nrmse(still, truth)], "useful": useful}
        for metric, sides in expected.items():
            found = rows("steps", workspace.root, id=run.id, split=split, metric=metric)
            assert [(row["channel"], row["step"]) for row in found] == [
                (name, step) for name in ("h", f"'{FIELDS[1]}") for step in "123"
            ]
            for column, values in zip(("value", "no_change"), sides, strict=True):
                assert [float(row[column]) for row in found] == pytest.approx(values.T.flatten(), rel=1e-3)
        (row,) = rows("results", workspace.root, id=run.id, rollout=3)
        assert row[f"{prefix}worst_channel"] == f"'{FIELDS[1]}"
        assert float(row[f"{prefix}worst_channel_percent"]) == pytest.approx(
            100 * nrmse(ours, truth)[:, 1].mean(), 1e-3
        )
        assert int(row[f"{prefix}useful_steps"]) == useful[0].sum(0).min()
    assert len(rows("results", workspace.root)) == 4


def test_listing_metrics_narrows_the_file_to_them(trained):
    workspace, settings = trained
    shutil.copytree(workspace.root, "out")
    tiny("out", *settings, "evaluation.metrics=max,spectral").remember([])
    invoke("collate", "out")
    assert {row["metric"] for row in rows("steps")} == {"max", "spectral_low", "spectral_mid", "spectral_high"}


def test_score_prints_each_field_and_writes_its_steps(trained):
    workspace, run = trained[0], trained[0].runs[1]
    files = workspace.folder(run) / "model.safetensors", workspace.root.parent / "test.npy"
    printed = invoke("score", *files, "--axes", "ntcxy", "-o", "one.csv").stdout
    truth, ours, still = rolled(workspace, run, "test")
    model, no_change = nrmse(ours, truth)[:, 1], nrmse(still, truth)[:, 1]
    (line,) = [line.split() for line in printed.splitlines() if line.split()[:2] == [FIELDS[1], "nrmse"]]
    expected = [model[0], no_change[0], model.mean(), no_change.mean(), model[2], no_change[2]]
    assert [float(word) for word in line[2:8]] == pytest.approx(expected, rel=2e-3)
    with open("one.csv", newline="") as file:
        found = [row for row in csv.DictReader(file) if (row["channel"], row["metric"]) == (f"'{FIELDS[1]}", "nrmse")]
    assert [float(row["value"]) for row in found] == pytest.approx(model, rel=1e-3)


def test_the_figures_show_each_field_by_name_with_its_own_values(trained):
    workspace, results = trained[0], Results(trained[0])
    with drawing.figure_style():
        drawn = {one.name: one.draw() for one in figures.plan_figures(results, tables.case_summaries(results))}
        drawn["spectra"].savefig("spectra.png")  # a name that is taken for a formula fails here
    truth, ours, still = rolled(workspace, workspace.runs[0], "validation")

    def lines(name, words):
        axes = next(axes for axes in drawn[name].axes if words in axes.get_title())
        return {line.get_label(): line.get_xydata() for line in axes.lines}

    by_time = lines("rollout", FIELDS[1])
    assert by_time["C0"][:, 1] == pytest.approx(100 * nrmse(ours, truth)[:, 1], rel=1e-3)
    assert by_time["persistence"][:, 1] == pytest.approx(100 * nrmse(still, truth)[:, 1], rel=1e-3)
    assert lines("spectra", FIELDS[1])["truth"][:, 1].sum() == pytest.approx(truth[0, -1, 1].var(), rel=1e-3)
    each = np.linalg.norm(ours - truth, axis=(2, 3)) / np.linalg.norm(truth, axis=(2, 3))
    assert lines("parameters", "1e-06")["C0"] == pytest.approx(np.c_[[0.1, 0.15, 0.2], 100 * each.mean(1)], rel=1e-3)
    assert lines("sweep", "rollout 3")["C0"][0, 1] == pytest.approx(100 * nrmse(ours, truth)[:, 1].mean(), rel=1e-3)
    assert list(lines("validation", "0.02")["C0"][:, 0]) == [10, 20]
    example = drawn["examples"].subfigs[1]
    assert FIELDS[1] in example.get_suptitle()
    assert np.asarray(example.axes[0].images[0].get_array()).T.flatten() == pytest.approx(truth[0, -1, 1])


def test_a_bad_field_shows_and_marks_the_whole():
    def errors(run, eval_spec, length):
        return entry([0.7] * length, 19, h=[0.5] * length, hu=[16 + 8 * run.seed] * length)

    made_up(errors, TWO_FIELDS % "")
    table = unpadded(invoke("collate", "out", "--format", "markdown").stdout)
    assert "| 1 | 2 | all | 0.70 ± 0 ! | 19.00 |" in table
    assert "| 1 | 2 | h | **0.50 ± 0** | 19.00 |" in table
    assert "| 1 | 2 | hu | 20.00 ± 5.66 ! | 19.00 |" in table
    assert [row["beats_no_change"] for row in rows("results", rollout=1)] == ["True", "False"]
    (row,) = rows("summary", rollout=2)
    assert (row["beats_no_change"], row["worst_channel"], float(row["worst_channel_percent"])) == ("False", "hu", 20)
    results = Results(made_up(errors, TWO_FIELDS % ""))
    assert tables.best_table(results, tables.case_summaries(results)).rows[2][1:5] == [
        "hu",
        "2",
        "C0",
        "20.00 ± 5.66 !",
    ]


@pytest.mark.parametrize(
    ("relative", "by_variance", "beats"),
    [
        ((0, 0), (0, 0), "True"),
        ((0.01, 0), (0.2, 0), "False"),
        ((None, None), (0, 0), "True"),
        ((None, None), (3, 0), "False"),
    ],
    ids=["constant and exact", "constant and drifting", "zero and exact", "zero and drifting"],
)
def test_a_field_that_never_changes_counts_against_a_model_only_if_it_is_wrong(relative, by_variance, beats):
    def errors(run, eval_spec, length):
        made = entry([1] * length)
        made["metrics"] = {
            name: {"model": [[0.01] * length, [ours] * length], "no_change": [[0.5] * length, [still] * length]}
            for name, (ours, still) in (("nrmse", relative), ("vrmse", by_variance))
        }
        return made

    made_up(errors, TWO_FIELDS % "")
    assert "nan" not in invoke("collate", "out").stdout
    assert {row["beats_no_change"] for name in ("results", "summary") for row in rows(name)} == {beats}


def test_a_rollout_is_not_useful_again_once_it_has_been_too_wrong():
    made_up(lambda run, eval_spec, length: entry([[40, 10], [10, None]][run.seed][:length], 20), "grid.configs=C0")
    invoke("collate", "out")
    assert [(row["value"], row["no_change"]) for row in rows("steps", metric="useful")] == [
        (value, "1") for value in "0010"
    ]
    assert [row["useful_steps"] for row in rows("results", rollout=2)] == ["0", "1"]


def test_results_of_format_1_give_their_nrmse_by_step():
    shutil.unpack_archive(DATA / "format-1.tar.xz", ".")
    invoke("collate", "format-1")
    (path,) = Path("format-1").glob("tasks/*-C0-*/result.json")
    found = rows("steps", "format-1", config="C0", metric="nrmse", channel="u")
    assert [100 * float(row["value"]) for row in found] == pytest.approx(
        read_record(path)["errors"]["5"]["by_step_percent"]
    )
    assert "chosen on the validation data" in invoke("best", "format-1", "--horizon", 5).stderr
