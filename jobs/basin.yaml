# Shallow water in a walled basin: three coupled fields, two training trajectories, and a forecast of 50 steps.
name: basin
recipe: paper

datasets:
  - {pde: shallow-water, boundaries: wall}

data: {samples: 24, validation: 8, test: 16, snapshots: 51, solver_dt: 0.025, refinement: 2}
source: {resolution: 32, initial: lines, samples: 208}   # plane-symmetric lines, with all of h, hu and hv
target: {resolution: 32}
model: {width: 24, layers: 2, scale: channels, predicts: change}

training: {iterations: 800, batch_size: 4, schedule: one-cycle, learning_rate: 5e-3, loss: channels}
pretraining: {iterations: 2000, batch_size: 32}
evaluation: {rollout: 50, metrics: [nrmse, vrmse]}

grid:
  configs: [C0, C1, S0, LS]
  sample_sizes: [2]
