# A real experiment at small size: both equations and all nine configurations, in about three minutes on two cores.
name: quick
recipe: paper   # keys that are left out have the paper's values; `prelowd init paper` shows them all

datasets:
  - {pde: diffusion, coefficients: [0.004]}
  - {pde: advection, coefficients: [0.4]}

data: {samples: 288, validation: 32}   # trajectories per dataset, and how many of them are held out
source: {dims: 1, resolution: 128}     # where the model is pretrained
target: {dims: 2, resolution: 32}      # where it is fine-tuned and scored
model: {width: 16, modes: 16}

training: {iterations: 600, batch_size: 8}
pretraining: {iterations: 1500, batch_size: 32}   # keys of `training` that differ for the source model

grid:
  configs: [C0, C1, C2, C3, C4, C5, C6, C7, C8]   # C0 starts from random weights; C1 fine-tunes every weight
  sample_sizes: [4]                    # trajectories to train on
  seeds: [0]
