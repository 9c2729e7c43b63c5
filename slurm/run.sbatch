#!/bin/bash
# A whole study, or a part of one, in a single job:
#
#   sbatch slurm/run.sbatch paper --only config=C0,C1
#
# Two minutes before the time limit the runs save. Submit the same line again to continue. Several such jobs may
# share one workspace: each task runs once. Add --gres=gpu:N to train on GPUs, one run on each.
#SBATCH --job-name=prelowd
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR2@120

# A variable that came along from the login shell must not hand the job GPUs that Slurm did not.
[[ -n ${SLURM_JOB_GPUS-} ]] || export CUDA_VISIBLE_DEVICES=

exec prelowd run "$@"
