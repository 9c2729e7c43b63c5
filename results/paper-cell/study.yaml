format_version: 1
name: paper-cell
keep_weights: true
checkpoint_seconds: 120.0
datasets:
- pde: diffusion
  coefficients: [0.004]
  linear: false
data: {samples: 8200, validation: 200, snapshots: 21, dt: 0.05, solver_dt: 0.01, refinement: 3, seed: 0}
source: {dims: 1, resolution: 1024, initial: standard}
target: {dims: 2, resolution: 64}
model: {kind: ffno, width: 128, modes: 16, layers: 4, share_axes: true, readout: branch, scale: none}
training: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 50, stop_when_stalled: true,
  precision: auto, compile: auto}
pretraining: {iterations: 5000, batch_size: 64, learning_rate: 0.001, weight_decay: 0.01, schedule: plateau, patience: 50,
  stop_when_stalled: true, precision: auto, compile: auto}
split: {average_orders: true, correction_width: 16, tune_source: false}
configurations: {}
grid:
  configs: [C0, C1]
  sample_sizes: [8]
  seeds: [0]
sweep: {}
evaluation: {rollout: 5}
