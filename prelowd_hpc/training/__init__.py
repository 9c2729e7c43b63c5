"""The training loop with its batches, losses, schedules and checkpoints."""
