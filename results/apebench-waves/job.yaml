# An FFNO that trains on plane waves, on APEBench's Burgers 160^2: zero-shot, and with one trajectory. It reads the folder that
# scripts/apebench_data.py writes, so run a copy beside that folder: `prelowd init apebench-waves`.
name: apebench-waves

datasets:
  - name: burgers-2d
    source: apebench/burgers-2d/lines.npy
    target: apebench/burgers-2d/train.npy
    test: apebench/burgers-2d/test.npy
    validation: 1
    channels: [u, v]
    vectors: [[u, v]]
    boundaries: periodic
    isotropic: true

source: {directions: all}
model: {modes: 81}   # all that the grid holds
training: {iterations: 1000, batch_size: 1}
pretraining: {iterations: 8000, batch_size: 16}
evaluation: {rollout: 100, starts: first, stride: 20, metrics: [nrmse]}
grid: {configs: [C1], sample_sizes: [0, 1], seeds: 0}
