# The three architectures that move between dimensions, at one width and depth, with and without pretraining.
# Each picks its learning rate on the validation set, and is then compared on the test set.
name: architectures
recipe: paper

datasets:
  - {pde: diffusion, coefficients: [0.004]}
  - {pde: advection, coefficients: [0.4]}

data: {samples: 80, validation: 16, test: 32}
source: {resolution: 32, initial: lines, samples: 528}
target: {resolution: 32}
model: {width: 16, layers: 3, modes: 17, predicts: change, scale: rms}

training: {iterations: 500, batch_size: 4, schedule: one-cycle, learning_rate: 3e-3}
pretraining: {iterations: 1000, batch_size: 32, learning_rate: 1e-2}
evaluation: {rollout: 20, metrics: [nrmse]}

grid:
  configs: [C0, C1]
  sample_sizes: [4]
sweep:
  model.kind: [ffno, attention, resnet]
  training.learning_rate: [3e-3, 1.5e-2]
