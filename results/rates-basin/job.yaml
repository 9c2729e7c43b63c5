# The problem of `basin`, with its data and test set, for R0 with its defaults.
name: rates-basin
extends: basin

grid: {configs: [R0]}
