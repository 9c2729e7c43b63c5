# R0 and R1, with their defaults, on APEBench's test sets. It reads the folder that scripts/apebench_data.py writes, so
# run a copy beside that folder: `prelowd init apebench`.
name: apebench
recipe: paper

datasets:
  - name: burgers-3d
    source: apebench/burgers-3d/lines.npy
    target: apebench/burgers-3d/train.npy
    validation: apebench/burgers-3d/validation.npy
    test: apebench/burgers-3d/test.npy
    channels: [u, v, w]
    vectors: [[u, v, w]]
  - name: burgers-2d
    source: apebench/burgers-2d/lines.npy
    target: apebench/burgers-2d/train.npy
    validation: apebench/burgers-2d/validation.npy
    test: apebench/burgers-2d/test.npy
    channels: [u, v]
    vectors: [[u, v]]
  - name: gray-scott-3d
    source: apebench/gray-scott-3d/lines.npy
    target: apebench/gray-scott-3d/train.npy
    validation: apebench/gray-scott-3d/validation.npy
    test: apebench/gray-scott-3d/test.npy
    channels: [u, v]
    vectors: []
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

evaluation: {rollout: 100, starts: first, stride: 20, metrics: [nrmse]}
grid: {configs: [R0, R1], sample_sizes: 4}
