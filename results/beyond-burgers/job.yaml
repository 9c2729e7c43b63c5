# Splitting on a nonlinear equation, beside its baselines. S1 is the method that was chosen beforehand.
name: beyond-burgers
recipe: paper

datasets:
  - {pde: burgers, coefficients: [0.01]}

data: {samples: 232, validation: 200, solver_dt: 0.0025}   # solved at 96 x 96
source: {resolution: 32, initial: lines, samples: 2200}
target: {resolution: 32}
model: {width: 32, modes: 17}

training: {iterations: 2000, batch_size: 4, schedule: one-cycle, learning_rate: 3e-3}
pretraining: {iterations: 8000, batch_size: 64, learning_rate: 3e-3}
evaluation: {rollout: 1}

grid:
  configs: [S0, S1, C0, C1, LS]
  sample_sizes: [4]
sweep:
  model.kind: [ffno, fno]   # the plain FNO, as a further baseline
