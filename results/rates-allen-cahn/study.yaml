format_version: 2
name: rates-allen-cahn
keep_weights: true
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- pde: allen-cahn
  coefficients: [0.001]
  linear: false
data: {samples: 48, validation: 16, test: 32, snapshots: 21, dt: 0.05, solver_dt: 0.01, refinement: 3, seed: 0}
source: {dims: 1, resolution: 32, initial: lines, components: all, samples: 2200}
target: {dims: 2, resolution: 32}
model:
  kind: ffno
  options: {}
  width: 32
  modes: 17
  layers: 4
  share_axes: true
  readout: residual
  scale: none
  predicts: change
training: {iterations: 2000, batch_size: 4, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.0, clip: 0.0}
pretraining: {iterations: 3000, batch_size: 64, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.0, clip: 0.0}
split: {average_orders: true, correction_width: 16, tune_source: false}
rate: {degree: 3, width: 32, substeps: auto, mirror: auto, conserve: true, effort: 1.0, cross_width: 16}
configurations: {}
methods: {}
grid:
  configs: [C0, C1, R0, S0]
  sample_sizes: [4]
  seeds: [0, 1, 2]
sweep:
  model.kind: [ffno]
evaluation:
  rollout: 20
  starts: all
  stride: 1
  metrics: [nrmse]
  useful_below: 0.3
