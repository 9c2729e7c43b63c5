# The paper's whole grid at the size of `quick`: 6 datasets, 9 configurations, 11 sample sizes and 3 seeds.
# Runs with 128 samples or more see their data less than twice.
name: paper-small
extends: quick
keep_weights: false

datasets:
  - {pde: diffusion, coefficients: [0.001, 0.002, 0.004]}
  - {pde: advection, coefficients: [0.1, 0.4, 1.0]}

data: {samples: 1056, validation: 32}

grid:
  sample_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
  seeds: [0, 1, 2]
