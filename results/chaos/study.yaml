# The paper's whole grid with a model too small to learn anything. scripts/chaos.py runs it under fire.
name: chaos
extends: paper
checkpoint_seconds: 0.02
data: {samples: 1026, validation: 2, snapshots: 6}
source: {resolution: 12}
target: {resolution: 10}
model: {width: 4, modes: 3, layers: 3}
training: {iterations: 10, batch_size: 4, precision: fp32}
