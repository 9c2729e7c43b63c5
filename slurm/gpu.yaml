# A site profile for GPU nodes. Copy it with `prelowd init gpu my-site.yaml`, edit it, and check it with
# `prelowd doctor --site my-site.yaml --probe`.

# account: my-project
# qos: normal
# sbatch: {mail-type: FAIL}  # any other sbatch option

pack: 11                     # fine-tunings per array element; they share start-up, compiled code and validation data
max_parallel: 16             # running elements, over the whole study

# `minutes` is per array element, and may be a Slurm time such as 1:30:00. `memory_gb` is per node.
generate:                    # needs no GPU
  # partition: cpu
  ranks: 4                   # several ranks need an MPI library
  mpi: pmi2                  # the srun --mpi value that suits it
  minutes: 30
  memory_gb: 4

train:
  # partition: gpu
  # constraint: h100
  # setup: ["module load cuda"]      # shell lines that run first in the job
  # sbatch: {gres: "gpu:h100:1"}     # to name the type of GPU
  gpus: 1
  runs_at_once: 2            # runs that share the element's GPUs and cores
  cpus: 4
  minutes: 60                # an element that needs longer requeues itself
  memory_gb: 16              # or omit, for a site that rejects --mem; likewise sbatch: {gres: omit}
  # ranks: 4                 # train each run on this many GPUs together, with runs_at_once: 1; also nodes

pretrain: {}                 # keys of `train` that differ

collate:                     # the small last job
  # partition: cpu
  minutes: 10
  memory_gb: 2

limits: {minutes: 2880, memory_gb: 128, attempts: 3}   # how far `resume` may go
