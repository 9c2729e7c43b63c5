# The runs that the paper's claims 1, 5 and 6 need, with its model of width 128, on 32 x 32 points. So that C0 converges in few
# steps, all predict the change and follow the one-cycle schedule. Use --only to run a part.
name: paper-wide
recipe: paper
keep_weights: false

datasets:
  - {pde: diffusion, coefficients: [0.001, 0.002, 0.004], sample_sizes: [0, 1, 2, 4, 8]}
  - {pde: advection, coefficients: [0.1, 0.4, 1.0], sample_sizes: [0, 1, 4, 8]}

data: {samples: 64, validation: 16}
source: {resolution: 32, samples: 528}
target: {resolution: 32}
model: {predicts: change}

training: {iterations: 500, batch_size: 4, schedule: one-cycle, learning_rate: 2e-3, precision: bf16}
pretraining: {iterations: 800, batch_size: 32}
evaluation: {starts: first}
grid: {seeds: 0}

sweep:
  source.directions: [axis, all]   # the paper's pretraining, and plane waves
