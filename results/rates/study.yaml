format_version: 3
name: rates
keep_weights: true
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- pde: vector-burgers
  coefficients: [0.005]
  linear: false
  isotropic: false
data: {samples: 2, validation: 2, test: 0, snapshots: 101, dt: 0.025, solver_dt: 0.025, refinement: 1, seed: 0}
source: {dims: 1, resolution: 32, initial: lines, components: all, directions: axis, samples: 130}
target: {dims: 3, resolution: 32}
model:
  kind: ffno
  options: {}
  width: 128
  modes: 16
  layers: 4
  share_axes: false
  readout: residual
  scale: none
  predicts: state
  conserve: false
training: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 100, stop_when_stalled: true,
  precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.0, relative_noise: 0.0, clip: 0.0, select: false}
pretraining: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.0, relative_noise: 0.0, clip: 0.0,
  select: false}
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
  configs: [R0]
  sample_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
  seeds: [0]
sweep: {}
evaluation:
  rollout: 100
  starts: all
  stride: 1
  metrics: [nrmse]
  useful_below: 0.3
