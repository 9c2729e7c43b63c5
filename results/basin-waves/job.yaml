# The data of `basin`, and an FFNO with the default settings that sees only the plane waves of its lines.
name: basin-waves

datasets:
  - {pde: shallow-water, boundaries: wall}

data: {samples: 24, validation: 8, test: 16, snapshots: 51, solver_dt: 0.025, refinement: 2}
source: {resolution: 32, directions: all, samples: 208}
target: {resolution: 32}
evaluation: {rollout: 50, metrics: [nrmse]}

grid: {configs: [C1], sample_sizes: [0]}
