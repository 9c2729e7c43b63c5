"""Running tasks on one machine or inside one Slurm job."""
