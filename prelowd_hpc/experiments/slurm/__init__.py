"""Submitting to Slurm, and following the jobs."""
