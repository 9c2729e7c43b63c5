# The runs with 1,024 samples that the paper's claims 2 and 4 need: the model of `paper-small`, trained as in the paper.
name: paper-long
extends: paper-small

datasets:
  - {pde: diffusion, coefficients: [0.001, 0.002], sample_sizes: [1024]}
  - {pde: diffusion, coefficients: [0.004], sample_sizes: [8, 1024]}

training: {iterations: 5000, batch_size: 64, patience: 100}

grid: {configs: [C0, C1], seeds: [0, 1]}
