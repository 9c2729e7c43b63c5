# The other methods on the 2D data of `apebench`, with its four training trajectories and about the time of a fit of R0.
# scripts/apebench_baselines.py tunes and scores a copy beside the data's folder: `prelowd init apebench-baselines`.
name: apebench-baselines
recipe: paper

datasets:
  - name: burgers-2d
    source: apebench/burgers-2d/lines.npy
    target: apebench/burgers-2d/train.npy
    validation: apebench/burgers-2d/validation.npy
    test: apebench/burgers-2d/test.npy
    channels: [u, v]
    vectors: [[u, v]]
  - name: gray-scott-2d
    source: apebench/gray-scott-2d/lines.npy
    target: apebench/gray-scott-2d/train.npy
    validation: apebench/gray-scott-2d/validation.npy
    test: apebench/gray-scott-2d/test.npy
    channels: [u, v]
    vectors: []
  - name: anisotropic
    source: apebench/anisotropic/lines.npy
    target: apebench/anisotropic/train.npy
    validation: apebench/anisotropic/validation.npy
    test: apebench/anisotropic/test.npy
  - name: kuramoto
    source: apebench/kuramoto/lines.npy
    target: apebench/kuramoto/train.npy
    validation: apebench/kuramoto/validation.npy
    test: apebench/kuramoto/test.npy
  - name: kolmogorov
    source: apebench/kolmogorov/lines.npy
    target: apebench/kolmogorov/train.npy
    validation: apebench/kolmogorov/validation.npy
    test: apebench/kolmogorov/test.npy

model: {width: 16, layers: 2, modes: 54, scale: channels, predicts: change}   # two thirds of the modes
training: {iterations: 500, batch_size: 1, schedule: one-cycle, noise: 0.003}
pretraining: {iterations: 1000, batch_size: 32}
split: {average_orders: false}
evaluation: {rollout: 100, starts: first, stride: 20, metrics: [nrmse]}

grid: {configs: [C0, C1, S0], sample_sizes: 4}
sweep:
  model.kind: [ffno, resnet]
  training.learning_rate: [3e-3, 1e-2, 3e-2]
  pretraining.learning_rate: [3e-3, 1e-2, 3e-2]
