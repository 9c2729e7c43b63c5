# The recipe that reaches a given error soonest, at the size at which `prelowd bench accuracy` times it.
# Extend it with your own datasets. A wider model may need a lower rate, so sweep that.
name: fast
recipe: paper

datasets:
  - {pde: diffusion, coefficients: 0.004}
  - {pde: advection, coefficients: 0.4}

data: {samples: 192, validation: 128}
source: {resolution: 96}
target: {resolution: 24}

model: {width: 16, modes: 8, predicts: change, scale: rms}   # for an equation that is not linear, scale: channels
training: {iterations: 1000, batch_size: 8, schedule: one-cycle, learning_rate: 3e-2}
evaluation: {stride: 4}

grid: {configs: [C0], sample_sizes: 64}
