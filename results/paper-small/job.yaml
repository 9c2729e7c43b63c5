# The paper's whole grid with the model and grids of `quick`: 6 datasets, 9 configurations, 11 sample sizes and 3 seeds.
# Source models train until they stall. The other runs are short: with 128 samples or more they see their data less than
# twice. At the paper's patience of 100 their rate would hardly fall, and their errors would be mostly noise.
name: paper-small
extends: quick
keep_weights: false

datasets:
  - {pde: diffusion, coefficients: [0.001, 0.002, 0.004]}
  - {pde: advection, coefficients: [0.1, 0.4, 1.0]}

data: {samples: 1056, validation: 32}

training: {iterations: 400, patience: 50, precision: fp32}
pretraining: {iterations: 5000, patience: 100}

grid:
  sample_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
  seeds: [0, 1, 2]
