# Burgers' equation for a velocity in 3D, learned from 1D runs alone and rolled out for 100 steps.
name: rates
recipe: paper

datasets:
  - {pde: vector-burgers, coefficients: 0.005}

data: {samples: 2, validation: 2, snapshots: 101, dt: 0.025, solver_dt: 0.025, refinement: 1}
source: {resolution: 32, initial: lines, samples: 130}
target: {dims: 3, resolution: 32}
evaluation: {rollout: 100, metrics: [nrmse]}

grid: {configs: [R0], seeds: 0}
