"""One run: its data order, steps, schedule, checkpoints, evaluation and result. Nothing here knows of Slurm."""
