# What `readout` and `patience` are worth, in which the paper's text and its code differ. Runs go on until they stall.
name: paper-variants
extends: quick
keep_weights: false

data: {samples: 320, validation: 64}
training: {iterations: 5000, precision: fp32}
pretraining: {iterations: 5000}

grid:
  configs: [C0, C1]
  sample_sizes: [8]
  seeds: [0, 1, 2]

sweep:
  model.readout: [residual, branch]
  training.patience: [100, 50]
  pretraining.patience: [100, 50]
