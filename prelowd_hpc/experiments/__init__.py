"""Running a study: its tasks, its workspace, the local pool and Slurm."""
