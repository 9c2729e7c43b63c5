# Where plain splitting fails: it applies the reaction once per axis.
extends: beyond-burgers
name: beyond-allen-cahn

datasets:
  - {pde: allen-cahn, coefficients: [0.001]}

data: {solver_dt: 0.01}
pretraining: {iterations: 3000}
