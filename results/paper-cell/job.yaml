# The paper's headline cell at its own size, with 200 validation trajectories in place of 2,000.
# The source model still trains on 8,000. About two hours on two cores.
name: paper-cell
extends: paper-released

datasets:
  - {pde: diffusion, coefficients: [0.004]}

data: {samples: 8200, validation: 200}

grid:
  configs: [C1, C0]
  sample_sizes: [8]
  seeds: [0]
