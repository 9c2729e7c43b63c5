# Small enough to train in a fraction of a second.
recipe: paper
datasets: {pde: diffusion, coefficients: 0.004}
data: {samples: 24, validation: 4, snapshots: 7}
source: {resolution: 32}
target: {resolution: 12}
model: {width: 6, modes: 5, layers: 3}
training: {iterations: 20, batch_size: 4, learning_rate: 0.02, patience: 3, precision: fp32}
grid: {configs: [C0, C1], sample_sizes: 2, seeds: [0, 1]}
