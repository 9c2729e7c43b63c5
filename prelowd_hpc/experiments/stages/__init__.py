"""What a task does: generating data, training, scoring."""
