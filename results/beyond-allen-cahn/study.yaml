format_version: 1
name: beyond-allen-cahn
keep_weights: true
checkpoint_seconds: 120.0
datasets:
- pde: allen-cahn
  coefficients: [0.001]
  linear: false
data: {samples: 232, validation: 200, snapshots: 21, dt: 0.05, solver_dt: 0.01, refinement: 3, seed: 0}
source: {dims: 1, resolution: 32, initial: lines, samples: 2200}
target: {dims: 2, resolution: 32}
model: {kind: ffno, width: 32, modes: 17, layers: 4, share_axes: true, readout: residual, scale: none}
training: {iterations: 2000, batch_size: 4, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto}
pretraining: {iterations: 3000, batch_size: 64, learning_rate: 0.003, weight_decay: 0.01, schedule: one-cycle, patience: 100,
  stop_when_stalled: true, precision: auto, compile: auto}
split: {average_orders: true, correction_width: 16, tune_source: false}
configurations: {}
grid:
  configs: [C0, C1, LS, S0, S1]
  sample_sizes: [4]
  seeds: [0, 1, 2]
sweep:
  model.kind: [ffno, fno]
evaluation: {rollout: 1}
