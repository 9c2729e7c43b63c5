format_version: 3
name: apebench-waves
keep_weights: true
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- name: burgers-2d
  linear: false
  source:
    path: [../../apebench/burgers-2d/lines.npy]
    fields: []
    space_stride: 1
    time_stride: 1
    offset: []
    drop_end_point: false
    uneven_times: false
    file_per_snapshot: false
    inputs: []
    names: [u, v]
    counts: [1, 2]
    wanted:
      domain:
        boundaries: [periodic]
        channels: [u0, u1]
        grid: []
        vectors:
        - [u0, u1]
        parameters: []
        static: []
        fixed_values: []
      states_boundaries: true
      units: [null, null]
    content:
      sha256: d9a28a91b65145653535df17ef79908ee4153a75501d0e1547ce94f558154b9e
      shape: [128, 51, 2, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      static: []
      parameters: []
      boundaries: [periodic]
      fixed_values: []
      info:
        spacing: [null]
        length_units: [null]
        field_units: [null, null]
        offsets: [0.0, 0.0]
        value_range:
        - [-0.8526277542114258, 0.9936415553092957]
        - [-1.3764400482177734, 1.1185075044631958]
        origin: [null]
      decisions: []
      warnings: []
  target:
    path: [../../apebench/burgers-2d/train.npy]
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
    wanted:
      domain:
        boundaries: [periodic, periodic]
        channels: [u0, u1]
        grid: []
        vectors:
        - [u0, u1]
        parameters: []
        static: []
        fixed_values: []
      states_boundaries: true
      units: []
    content:
      sha256: b6714ad214afdb9f81d498fccf22b1e901ab4d7313a97405cf5ed00d103ef0f4
      shape: [4, 101, 2, 160, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      static: []
      parameters: []
      boundaries: [periodic, periodic]
      fixed_values: []
      info:
        spacing: [null, null]
        length_units: [null, null]
        field_units: [null, null]
        offsets: [0.0, 0.0]
        value_range:
        - [-1.1889665126800537, 1.3326270580291748]
        - [-1.3207889795303345, 1.3454948663711548]
        origin: [null, null]
      decisions: []
      warnings: []
  validation: 1
  test:
    path: [../../apebench/burgers-2d/test.npy]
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
    wanted:
      domain:
        boundaries: [periodic, periodic]
        channels: [u0, u1]
        grid: []
        vectors:
        - [u0, u1]
        parameters: []
        static: []
        fixed_values: []
      states_boundaries: true
      units: [null, null]
    content:
      sha256: c440e4122c832d00ca912a7c3d5d554256546ba57a91246b035e3208faf4ed54
      shape: [3, 101, 2, 160, 160]
    supplied:
      channels: [u0, u1]
      vectors: []
      static: []
      parameters: []
      boundaries: [periodic, periodic]
      fixed_values: []
      info:
        spacing: [null, null]
        length_units: [null, null]
        field_units: [null, null]
        offsets: [0.0, 0.0]
        value_range:
        - [-1.8572115898132324, 1.0803104639053345]
        - [-1.2092387676239014, 1.3333969116210938]
        origin: [null, null]
      decisions: []
      warnings: []
  channels: [u, v]
  vectors:
  - [u, v]
  boundaries: [periodic]
  isotropic: true
data: {samples: 10000, validation: 2000, test: 0, snapshots: 21, dt: 0.05, solver_dt: 0.001, refinement: 3, seed: 0}
source: {dims: 1, resolution: 1024, initial: standard, components: all, directions: all}
target: {dims: 2, resolution: 64}
model:
  kind: ffno
  options: {}
  width: 32
  modes: 81
  layers: 3
  share_axes: false
  readout: residual
  scale: channels
  predicts: change
  conserve: true
training: {iterations: 1000, batch_size: 1, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: rmse, unroll: 1, noise: 0.0, relative_noise: 0.3, clip: 0.0,
  select: true}
pretraining: {iterations: 8000, batch_size: 16, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: rmse, unroll: 1, noise: 0.0, relative_noise: 0.1, clip: 0.0,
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
