format_version: 2
name: rates-basin
keep_weights: true
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- pde: shallow-water
  linear: false
  boundaries: [wall]
data: {samples: 24, validation: 8, test: 16, snapshots: 51, dt: 0.05, solver_dt: 0.025, refinement: 2, seed: 0}
source: {dims: 1, resolution: 32, initial: lines, components: all, samples: 208}
target: {dims: 2, resolution: 32}
model:
  kind: ffno
  options: {}
  width: 24
  modes: 16
  layers: 2
  share_axes: false
  readout: residual
  scale: channels
  predicts: change
training: {iterations: 800, batch_size: 4, learning_rate: 0.005, weight_decay: 0.01, schedule: one-cycle, patience: 100, stop_when_stalled: true,
  precision: auto, compile: auto, loss: channels, unroll: 1, noise: 0.0, clip: 0.0}
pretraining: {iterations: 2000, batch_size: 32, learning_rate: 0.005, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: channels, unroll: 1, noise: 0.0, clip: 0.0}
split: {average_orders: true, correction_width: 16, tune_source: false}
rate: {degree: 3, width: 32, substeps: auto, mirror: auto, conserve: true, effort: 1.0, cross_width: 16}
configurations: {}
methods: {}
grid:
  configs: [R0]
  sample_sizes: [2]
  seeds: [0, 1, 2]
sweep: {}
evaluation:
  rollout: 50
  starts: all
  stride: 1
  metrics: [nrmse, vrmse]
  useful_below: 0.3
