# The settings of `fast`, and of the FNO that it is timed against, are the best of this sweep on data of another seed.
# For that FNO add --set model.file=prelowd_hpc/bench/neuraloperator_fno.py, and another --out.
name: fast-tuning
extends: fast
data: {seed: 1, samples: 96, validation: 32}
training: {iterations: 500}
grid: {seeds: 0}
sweep:
  training.learning_rate: [3e-3, 1e-2, 3e-2, 1e-1]
  model.scale: [channels, rms]
