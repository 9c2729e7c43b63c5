format_version: 1
name: paper-long
keep_weights: false
checkpoint_seconds: 120.0
datasets:
- pde: diffusion
  coefficients: [0.001, 0.002]
  linear: false
  sample_sizes: [1024]
- pde: diffusion
  coefficients: [0.004]
  linear: false
  sample_sizes: [8, 1024]
data: {samples: 1056, validation: 32, snapshots: 21, dt: 0.05, solver_dt: 0.001, refinement: 3, seed: 0}
source: {dims: 1, resolution: 128, initial: standard}
target: {dims: 2, resolution: 32}
model: {kind: ffno, width: 16, modes: 16, layers: 4, share_axes: true, readout: residual, scale: none}
training: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 100, stop_when_stalled: true,
  precision: fp32, compile: auto}
pretraining: {iterations: 5000, batch_size: 32, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 100,
  stop_when_stalled: true, precision: fp32, compile: auto}
split: {average_orders: true, correction_width: 16, tune_source: false}
configurations: {}
grid:
  configs: [C0, C1]
  sample_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
  seeds: [0, 1]
sweep: {}
evaluation: {rollout: 5}
