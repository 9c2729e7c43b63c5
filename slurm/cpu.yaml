# A site profile for CPU nodes. Copy it with `prelowd init cpu my-site.yaml`, edit it, and check it with
# `prelowd doctor --site my-site.yaml --probe`.

# partition: main            # left out: the cluster's default
# account: my-project
# qos: normal
# constraint: avx512         # one kind of processor keeps precision and rounding the same for all runs
# setup: ["module load gcc"] # shell lines that run first in every job
# sbatch: {mail-type: FAIL}  # any other sbatch option
# Each stage below may set these six keys for itself.

pack: 11                     # fine-tunings per array element; they share start-up and compiled code
max_parallel: 64             # running elements, over the whole study

# `minutes` is per array element, and may be a Slurm time such as 1:30:00. `memory_gb` is per node.
# Several ranks need an MPI library, and `mpi` must be the srun --mpi value that suits it.
generate: {ranks: 4, nodes: 1, minutes: 30, memory_gb: 4, mpi: pmi2}
train: {cpus: 8, runs_at_once: 1, minutes: 240, memory_gb: 8}   # an element that needs longer requeues itself
pretrain: {}                 # keys of `train` that differ
collate: {minutes: 10, memory_gb: 2}   # the small last job

limits: {minutes: 2880, memory_gb: 128, attempts: 3}   # how far `resume` may go
