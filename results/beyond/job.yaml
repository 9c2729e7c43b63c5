# Operator splitting on the two linear equations at 64 x 64, beside its baselines.
name: beyond
recipe: paper

datasets:
  - {pde: diffusion, coefficients: [0.004]}
  - {pde: advection, coefficients: [0.4]}

data: {samples: 264, validation: 200}
source: {resolution: 64, initial: lines, samples: 2200}   # lines cut from 2D fields, and solved in 1D
model: {width: 32, modes: 33, scale: rms}                 # all the modes of 64 points; rms needs a linear equation

training: {iterations: 1000, batch_size: 4, schedule: one-cycle, learning_rate: 3e-3}
pretraining: {iterations: 4000, batch_size: 64, learning_rate: 3e-3}
split: {average_orders: false}   # these equations' axes commute
evaluation: {rollout: 1}

grid:
  configs: [S0, S1, C0, C1, LS]
  sample_sizes: [4]
