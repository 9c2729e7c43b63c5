# A site profile for the throwaway cluster that slurm/local-slurm starts on a machine with two cores.
pack: 9
max_parallel: 2
generate: {ranks: 2, minutes: 30, memory_gb: 2, mpi: pmi2}
train: {cpus: 1, minutes: 120, memory_gb: 4}
