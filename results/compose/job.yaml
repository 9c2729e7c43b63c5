# Rates that were learned apart, added up to equations that neither saw: a reaction, and what carries it along.
name: compose
recipe: paper

datasets:
  - name: advected
    pde: reacting-flow
    coefficients: 0.004
    rates:
      - {pde: advection, coefficient: 0.4}
      - {pde: allen-cahn, coefficient: 0.004}
  - name: steepened
    pde: reacting-flow
    coefficients: 0.014                       # the two diffusivities add up
    parameters: {speed: 0, steepening: 1}
    rates:
      - {pde: burgers, coefficient: 0.01}
      - {pde: allen-cahn, coefficient: 0.004}
  - name: advected-own-lines                  # to compare: lines of the whole equation
    pde: reacting-flow
    coefficients: 0.004

data: {samples: 4, validation: 4, test: 8, snapshots: 51, solver_dt: 0.002, refinement: 1}
source: {resolution: 64, initial: lines, samples: 132}
target: {resolution: 64}
evaluation: {rollout: 50, metrics: [nrmse]}

grid: {configs: [R0], seeds: 0}
