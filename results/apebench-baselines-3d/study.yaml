format_version: 2
name: apebench-baselines-3d
keep_weights: true
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- name: burgers-3d
  linear: false
  source:
    path: [../../apebench/burgers-3d/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v, w]
    counts: [1, 2, 3]
    content:
      sha256: bfd87bc0afb3d27ae96525222a0b05baf644e27030cb739a4819fa0a321b0535
      shape: [256, 51, 3, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/burgers-3d/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v, w]
    counts: [3]
    content:
      sha256: 0ef57aacf19063ac56b064f5f0d031435a18c4e0deb9fe75bf116dc0e54da97e
      shape: [4, 101, 3, 32, 32, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/burgers-3d/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v, w]
    counts: [3]
    content:
      sha256: c856ec3aa8f0e832949465d490052703d61c8b8c7e38d5b7344e09eb2df04fd3
      shape: [2, 101, 3, 32, 32, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/burgers-3d/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v, w]
    counts: [3]
    content:
      sha256: 2cebd2d772a5b719a49386341b35b7c37845a6768d343b3ac8121cc922619633
      shape: [10, 101, 3, 32, 32, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      boundaries: []
  channels: [u, v, w]
  vectors:
  - [u, v, w]
- name: gray-scott-3d
  linear: false
  source:
    path: [../../apebench/gray-scott-3d/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 81aaefc0ca91989351add9963389fa66f98dcd428c4798d8392d02498d2d4bc2
      shape: [256, 51, 2, 32]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  target:
    path: [../../apebench/gray-scott-3d/train.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 7a393f236d62eb8faf15b56a71af8a59135f0419758694f529d6c3f461d9b9bd
      shape: [4, 101, 2, 32, 32, 32]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  validation:
    path: [../../apebench/gray-scott-3d/validation.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: e896acbff4ddd9f450097958660f5488f3ed8663d77d45de534a314ee05ba938
      shape: [2, 101, 2, 32, 32, 32]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  test:
    path: [../../apebench/gray-scott-3d/test.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [2]
    content:
      sha256: 1c9e247ba0cdc635d7555bd0db19a1effb1e48e52ec8303e06c5668dc44b3e3d
      shape: [10, 101, 2, 32, 32, 32]
    supplied:
      channels: [u0, u1]
      vectors: []
      boundaries: []
  channels: [u, v]
data: {samples: 10000, validation: 2000, test: 0, snapshots: 21, dt: 0.05, solver_dt: 0.001, refinement: 3, seed: 0}
source: {dims: 1, resolution: 1024, initial: standard, components: all}
target: {dims: 2, resolution: 64}
model:
  kind: ffno
  options: {}
  width: 16
  modes: 11
  layers: 2
  share_axes: false
  readout: residual
  scale: channels
  predicts: change
training: {iterations: 500, batch_size: 1, learning_rate: 0.001, weight_decay: 0.01, schedule: one-cycle, patience: 100, stop_when_stalled: true,
  precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.003, clip: 0.0}
pretraining: {iterations: 1000, batch_size: 32, learning_rate: 0.001, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.003, clip: 0.0}
split: {average_orders: false, correction_width: 16, tune_source: false}
rate: {degree: 3, width: 32, substeps: auto, mirror: auto, conserve: true, effort: 1.0, cross_width: 16}
configurations: {}
methods: {}
grid:
  configs: [C0, C1, S0]
  sample_sizes: [4]
  seeds: [0, 1, 2]
sweep:
  model.kind: [ffno, resnet]
  pretraining.learning_rate: [0.003, 0.01, 0.03]
  training.learning_rate: [0.003, 0.01, 0.03]
evaluation:
  rollout: 100
  starts: first
  stride: 20
  metrics: [nrmse]
  useful_below: 0.3
