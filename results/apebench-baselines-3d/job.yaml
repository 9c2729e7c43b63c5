# The same in 3D. Run a copy beside one of `apebench-baselines`.
name: apebench-baselines-3d
extends: apebench-baselines.yaml

datasets:
  - name: burgers-3d
    source: apebench/burgers-3d/lines.npy
    target: apebench/burgers-3d/train.npy
    validation: apebench/burgers-3d/validation.npy
    test: apebench/burgers-3d/test.npy
    channels: [u, v, w]
    vectors: [[u, v, w]]
  - name: gray-scott-3d
    source: apebench/gray-scott-3d/lines.npy
    target: apebench/gray-scott-3d/train.npy
    validation: apebench/gray-scott-3d/validation.npy
    test: apebench/gray-scott-3d/test.npy
    channels: [u, v]
    vectors: []

model: {modes: 11}
