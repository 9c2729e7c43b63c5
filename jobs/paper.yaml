# The study of Hemmasian and Barati Farimani, as the paper's text describes it: 1,800 trainings.
name: paper
recipe: paper                    # the paper's values for the keys of `model` and `training` that are left out
# store: /scratch/me/prelowd     # keep data and pretrainings there, shared between studies
keep_weights: true               # false keeps no fine-tuned model, which saves 17 GB here
checkpoint_seconds: 120

datasets:
  - {pde: diffusion, coefficients: [0.001, 0.002, 0.004]}
  - {pde: advection, coefficients: [0.1, 0.4, 1.0]}

data:
  samples: 10000                 # trajectories per dataset
  validation: 2000               # of those, held out from all training
  snapshots: 21
  dt: 0.05                       # time between snapshots
  solver_dt: 0.001               # the solver's step; it must divide dt
  seed: 0

source: {dims: 1, resolution: 1024}   # where the model is pretrained
target: {dims: 2, resolution: 64}     # where it is fine-tuned and scored

model:
  kind: ffno
  width: 128
  modes: 16
  layers: 4
  share_axes: true               # one set of Fourier weights for all axes
  readout: residual              # residual reads the sum of all layers; branch reads the last layer's output alone

training:
  iterations: 5000
  batch_size: 64                 # pairs of consecutive snapshots
  learning_rate: 1e-3
  weight_decay: 0.01
  schedule: plateau
  patience: 100                  # steps without improvement before the rate is multiplied by 0.2
  stop_when_stalled: true        # stop once the rate is below 1e-4 of its start
  precision: auto                # auto, fp32, bf16, fp16
  compile: auto                  # auto, true, false

pretraining: {}                  # keys of `training` that differ for the source model

grid:
  configs: [C0, C1, C2, C3, C4, C5, C6, C7, C8]   # C0 starts from random weights; C1 fine-tunes every weight
  sample_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]   # trajectories to train on
  seeds: [0, 1, 2]

evaluation: {rollout: 5}         # autoregressive steps, reported beside the next-step error
