format_version: 2
name: compose
keep_weights: true
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- name: advected
  pde: reacting-flow
  coefficients: [0.004]
  linear: false
  rates:
  - {pde: advection, coefficient: 0.4}
  - {pde: allen-cahn, coefficient: 0.004}
- name: advected-own-lines
  pde: reacting-flow
  coefficients: [0.004]
  linear: false
- name: steepened
  pde: reacting-flow
  coefficients: [0.014]
  linear: false
  parameters: {speed: 0.0, steepening: 1.0}
  rates:
  - {pde: burgers, coefficient: 0.01}
  - {pde: allen-cahn, coefficient: 0.004}
data: {samples: 4, validation: 4, test: 8, snapshots: 51, dt: 0.05, solver_dt: 0.002, refinement: 1, seed: 0}
source: {dims: 1, resolution: 64, initial: lines, components: all, samples: 132}
target: {dims: 2, resolution: 64}
model:
  kind: ffno
  options: {}
  width: 128
  modes: 16
  layers: 4
  share_axes: true
  readout: residual
  scale: none
  predicts: state
training: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 100, stop_when_stalled: true,
  precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.0, clip: 0.0}
pretraining: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto, loss: relative, unroll: 1, noise: 0.0, clip: 0.0}
split: {average_orders: true, correction_width: 16, tune_source: false}
rate: {degree: 3, width: 32, substeps: auto, mirror: auto, conserve: true, effort: 1.0, cross_width: 16}
configurations: {}
methods: {}
grid:
  configs: [R0]
  sample_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
  seeds: [0]
sweep: {}
evaluation:
  rollout: 50
  starts: all
  stride: 1
  metrics: [nrmse]
  useful_below: 0.3
