"""The functions for a notebook: `train`, `discover`, `rollout` and `evaluate`. None needs a study or a file."""
