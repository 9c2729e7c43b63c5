# A first real experiment, in a few minutes on two cores: both of the paper's equations and all nine configurations.
# It is `quick` with a recipe that suits brief training. On four trajectories, a mostly frozen model may still fail.
name: starter
extends: quick

source: {resolution: 64, initial: lines}   # 1D runs that start from lines cut out of 2D fields
model: {predicts: change, scale: rms}
training: {iterations: 300, batch_size: 4, schedule: one-cycle, learning_rate: 1e-2, unroll: 2, noise: 0.02}
pretraining: {iterations: 1000, unroll: 1, noise: 0.05}
