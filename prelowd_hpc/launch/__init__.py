"""Running tasks on this machine or on Slurm, telling how they stand, and deciding what runs again."""
