# For slurm/local-slurm on two cores. results/README.md explains the preloaded file.
pack: 33
max_parallel: 2
generate: {ranks: 2, minutes: 30, memory_gb: 2, mpi: pmi2}
train: {cpus: 1, minutes: 120, memory_gb: 4, setup: ["export LD_PRELOAD=~/mkl.so"]}
