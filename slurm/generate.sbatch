#!/bin/bash
# A study's data on several MPI ranks:
#
#   sbatch slurm/generate.sbatch paper
#
# pmi2 suits the MPICH wheel; `srun --mpi=list` shows what else the cluster offers.
#SBATCH --job-name=prelowd-generate
#SBATCH --ntasks=8
#SBATCH --mem-per-cpu=512M
#SBATCH --time=30

srun --mpi=pmi2 prelowd generate "$@"
