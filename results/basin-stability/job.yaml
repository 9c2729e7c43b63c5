# What each setting for stable rollouts buys at 50 steps. Use --only to vary one at a time.
name: basin-stability
extends: basin

grid: {configs: [C0]}
sweep:
  training.unroll: [1, 4]
  training.noise: [0, 0.003, 0.03]
  training.clip: [0, 0.1]
  training.loss: [relative, channels, mse, mae]
