# What half precision and stopping early do to the final error; scripts/measure_precision.py runs its variants.
# Defaults were chosen from these runs, so the data has a seed that no other study uses.
name: precision
recipe: paper
keep_weights: false
datasets:
  - {pde: diffusion, coefficients: [0.004]}
  - {pde: advection, coefficients: [0.4]}
data: {samples: 1064, validation: 64, seed: 101}
source: {dims: 1, resolution: 128}
target: {dims: 2, resolution: 32}
model: {width: 32}
training: {batch_size: 8, precision: fp32, compile: false}
pretraining: {batch_size: 32}
grid: {configs: [C0, C1], sample_sizes: [8], seeds: [0, 1, 2]}
