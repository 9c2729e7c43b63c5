format_version: 3
name: basin-waves
keep_weights: true
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- pde: shallow-water
  linear: false
  boundaries: [wall]
  isotropic: false
data: {samples: 24, validation: 8, test: 16, snapshots: 51, dt: 0.05, solver_dt: 0.025, refinement: 2, seed: 0}
source: {dims: 1, resolution: 32, initial: standard, components: all, directions: all, samples: 208}
target: {dims: 2, resolution: 32}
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
training: {iterations: 1000, batch_size: 4, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: rmse, unroll: 1, noise: 0.0, relative_noise: 0.3, clip: 0.0,
  select: true}
pretraining: {iterations: 8000, batch_size: 32, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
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
  sample_sizes: [0]
  seeds: [0, 1, 2]
sweep: {}
evaluation:
  rollout: 50
  starts: all
  stride: 1
  metrics: [nrmse]
  useful_below: 0.3
