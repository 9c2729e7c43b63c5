# Diffusion at 32 x 32 x 32, from a source model of lines.
name: beyond-3d
recipe: paper

datasets:
  - {pde: diffusion, coefficients: [0.004]}

data: {samples: 216, validation: 200, snapshots: 6}
source: {resolution: 32, initial: lines, samples: 2200}
target: {dims: 3, resolution: 32}
model: {width: 16, modes: 17, scale: rms}

training: {iterations: 400, batch_size: 1, schedule: one-cycle, learning_rate: 3e-3}
pretraining: {iterations: 4000, batch_size: 64, learning_rate: 3e-3}
split: {average_orders: false}
evaluation: {rollout: 1}

grid:
  configs: [S0, C0, C1, LS]
  sample_sizes: [4]
