# An FFNO that trains on plane waves, on APEBench's Burgers 32^3: zero-shot, and with one trajectory. It reads the folder that
# scripts/apebench_data.py writes, so run a copy beside that folder: `prelowd init apebench-waves-3d`.
name: apebench-waves-3d

datasets:
  - name: burgers-3d
    source: apebench/burgers-3d/lines.npy
    target: apebench/burgers-3d/train.npy
    test: apebench/burgers-3d/test.npy
    validation: 1
    channels: [u, v, w]
    vectors: [[u, v, w]]
    boundaries: periodic
    isotropic: true

source: {directions: all}
training: {iterations: 250, batch_size: 1}
pretraining: {iterations: 4000, batch_size: 32, relative_noise: 0.3}
evaluation: {rollout: 100, starts: first, stride: 20, metrics: [nrmse]}
grid: {configs: [C1], sample_sizes: [0, 1], seeds: 0}
