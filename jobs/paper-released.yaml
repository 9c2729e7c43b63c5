# The paper's study with the three settings in which the authors' released code differs from their text.
name: paper-released
extends: paper
data: {solver_dt: 0.01}
model: {readout: branch}
training: {patience: 50}
