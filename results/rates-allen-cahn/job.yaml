# Where splitting fails: R0 beside the others over 20 steps, on the problem and with the recipe of beyond-allen-cahn.
name: rates-allen-cahn
extends: beyond-allen-cahn

data: {samples: 48, validation: 16, test: 32}
model: {predicts: change}
evaluation: {rollout: 20, metrics: [nrmse]}
grid: {configs: [R0, S0, C0, C1]}
sweep: {model.kind: [ffno]}
