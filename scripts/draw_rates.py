"""The README's picture, from the workspace of `prelowd run rates`.

python scripts/draw_rates.py runs/rates results/rates/picture.png
"""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import prelowd_hpc as pl
from prelowd_hpc.experiments.workspace import MODEL, Workspace
from prelowd_hpc.io.shards import ShardedDataset

STEPS = 20  # later the field has all but decayed


@torch.no_grad()
def draw(root: Path, out: Path) -> None:
    workspace = Workspace.open(root)
    run = workspace.runs[0]
    assert run.parent
    line = ShardedDataset(workspace.folder(run.parent.inputs[0])).read([5])[0, :, 0]
    truth, model = ShardedDataset(workspace.folder(run.data)).read([0])[0], pl.load_model(workspace.folder(run) / MODEL)
    state = torch.from_numpy(truth[:1])
    for _ in range(STEPS):
        state = model(state)
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    first, *cubes = figure.subplots(1, 4)
    first.imshow(line, cmap="RdBu_r", origin="lower", aspect="auto", vmin=-abs(line).max(), vmax=abs(line).max())
    first.set(title="trained on 1D runs like this", xlabel="x", ylabel="time", xticks=[], yticks=[], box_aspect=1)
    shown = {"a 3D start": truth[0], f"the solver, {STEPS} steps on": truth[STEPS], "R0": state[0].numpy()}
    for axes, (title, field) in zip(cubes, shown.items(), strict=True):
        size = 0.8 * np.abs((truth[0] if axes is cubes[0] else truth[STEPS])[0]).max()
        n = field.shape[1] - 1
        a, b = np.meshgrid(*[np.arange(n + 1.0)] * 2, indexing="ij")
        faces = ((field[0, :, 0, :], a, b), (field[0, -1], n + 0.45 * a, b + 0.3 * a))
        for values, x, y in (*faces, (field[0, :, :, -1], a + 0.45 * b, n + 0.3 * b)):
            axes.pcolormesh(x, y, values, cmap="RdBu_r", vmin=-size, vmax=size, shading="gouraud")
        edges = [[0, 0], [n, 0], [n, n], [0, n], [0, 0], [0, n], [0.45 * n, 1.3 * n], [1.45 * n, 1.3 * n], [n, n]]
        axes.plot(*np.transpose([*edges, [n, 0], [1.45 * n, 0.3 * n], [1.45 * n, 1.3 * n]]), "k", linewidth=0.6)
        axes.set(title=title, aspect=1)
        axes.set_axis_off()
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
