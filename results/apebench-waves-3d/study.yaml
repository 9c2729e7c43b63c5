format_version: 3
name: apebench-waves-3d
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
    wanted:
      domain:
        boundaries: [periodic]
        channels: [u0, u1, u2]
        grid: []
        vectors:
        - [u0, u1, u2]
        parameters: []
        static: []
        fixed_values: []
      states_boundaries: true
      units: [null, null, null]
    content:
      sha256: 271c3289faf2f0479dcc6961f52bfb62c615989fb04b56fbf78955912fb525f0
      shape: [32, 51, 3, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      static: []
      parameters: []
      boundaries: [periodic]
      fixed_values: []
      info:
        spacing: [null]
        length_units: [null]
        field_units: [null, null, null]
        offsets: [0.0, 0.0, 0.0]
        value_range:
        - [-0.9081618189811707, 0.7199558615684509]
        - [-0.7833867073059082, 0.8266584277153015]
        - [-0.9590802192687988, 0.9999999403953552]
        origin: [null]
      decisions: []
      warnings: []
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
    wanted:
      domain:
        boundaries: [periodic, periodic, periodic]
        channels: [u0, u1, u2]
        grid: []
        vectors:
        - [u0, u1, u2]
        parameters: []
        static: []
        fixed_values: []
      states_boundaries: true
      units: []
    content:
      sha256: 0ef57aacf19063ac56b064f5f0d031435a18c4e0deb9fe75bf116dc0e54da97e
      shape: [4, 101, 3, 32, 32, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      static: []
      parameters: []
      boundaries: [periodic, periodic, periodic]
      fixed_values: []
      info:
        spacing: [null, null, null]
        length_units: [null, null, null]
        field_units: [null, null, null]
        offsets: [0.0, 0.0, 0.0]
        value_range:
        - [-1.0, 0.8902432918548584]
        - [-1.0, 0.9249712824821472]
        - [-0.847055196762085, 0.9756715893745422]
        origin: [null, null, null]
      decisions: []
      warnings: []
  validation: 1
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
    wanted:
      domain:
        boundaries: [periodic, periodic, periodic]
        channels: [u0, u1, u2]
        grid: []
        vectors:
        - [u0, u1, u2]
        parameters: []
        static: []
        fixed_values: []
      states_boundaries: true
      units: [null, null, null]
    content:
      sha256: 062222d1095b4939e1088920e22edae2ce2f5473f5d6102aaa7cb69f8f75645e
      shape: [3, 101, 3, 32, 32, 32]
    supplied:
      channels: [u0, u1, u2]
      vectors: []
      static: []
      parameters: []
      boundaries: [periodic, periodic, periodic]
      fixed_values: []
      info:
        spacing: [null, null, null]
        length_units: [null, null, null]
        field_units: [null, null, null]
        offsets: [0.0, 0.0, 0.0]
        value_range:
        - [-0.8613124489784241, 0.9713756442070007]
        - [-0.9387925863265991, 0.9337816834449768]
        - [-0.9121338129043579, 0.8362899422645569]
        origin: [null, null, null]
      decisions: []
      warnings: []
  channels: [u, v, w]
  vectors:
  - [u, v, w]
  boundaries: [periodic]
  isotropic: true
data: {samples: 10000, validation: 2000, test: 0, snapshots: 21, dt: 0.05, solver_dt: 0.001, refinement: 3, seed: 0}
source: {dims: 1, resolution: 1024, initial: standard, components: all, directions: all}
target: {dims: 2, resolution: 64}
model:
  kind: ffno
  options: {}
  width: 32
  modes: 16
  layers: 3
  share_axes: false
  readout: residual
  scale: channels
  predicts: change
  conserve: true
training: {iterations: 250, batch_size: 1, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100, stop_when_stalled: true,
  precision: auto, compile: auto, loss: rmse, unroll: 1, noise: 0.0, relative_noise: 0.3, clip: 0.0, select: true}
pretraining: {iterations: 4000, batch_size: 32, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: rmse, unroll: 1, noise: 0.0, relative_noise: 0.3, clip: 0.0,
  select: true}
split: {average_orders: true, correction_width: 16, tune_source: false}
rate:
  degree: 3
  width: 32
  substeps: auto
  mirror: auto
  conserve: true
  effort: 1.0
  cross_width: 16
  terms: []
  lift: isotropic
configurations: {}
methods: {}
grid:
  configs: [C1]
  sample_sizes: [0, 1]
  seeds: [0]
sweep: {}
evaluation:
  rollout: 100
  starts: first
  stride: 20
  metrics: [nrmse]
  useful_below: 0.3
