format_version: 3
name: paper-wide
keep_weights: false
tensorboard: false
checkpoint_seconds: 120.0
datasets:
- pde: diffusion
  coefficients: [0.001, 0.002, 0.004]
  linear: false
  sample_sizes: [0, 1, 2, 4, 8]
  isotropic: false
- pde: advection
  coefficients: [0.1, 0.4, 1.0]
  linear: false
  sample_sizes: [0, 1, 4, 8]
  isotropic: false
data: {samples: 64, validation: 16, test: 0, snapshots: 21, dt: 0.05, solver_dt: 0.001, refinement: 3, seed: 0}
source: {dims: 1, resolution: 32, initial: standard, components: all, directions: axis, samples: 528}
target: {dims: 2, resolution: 32}
model:
  kind: ffno
  options: {}
  width: 128
  modes: 16
  layers: 4
  share_axes: true
  readout: residual
  scale: none
  predicts: change
  conserve: false
training: {iterations: 500, batch_size: 4, learning_rate: 0.002, weight_decay: 0.01, schedule: one-cycle, patience: 100, stop_when_stalled: true,
  precision: bf16, compile: auto, loss: relative, unroll: 1, noise: 0.0, relative_noise: 0.0, clip: 0.0, select: false}
pretraining: {iterations: 800, batch_size: 32, learning_rate: 0.002, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: bf16, compile: auto, loss: relative, unroll: 1, noise: 0.0, relative_noise: 0.0, clip: 0.0,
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
  configs: [C0, C1, C2, C3, C4, C5, C6, C7, C8]
  sample_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
  seeds: [0]
sweep:
  source.directions: [all, axis]
evaluation:
  rollout: 5
  starts: first
  stride: 1
  metrics: []
  useful_below: 0.3
