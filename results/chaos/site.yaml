pack: 40 # 45 elements of fine-tunings, which is more than one array holds, and than the user may submit
max_parallel: 2
generate: {ranks: 3, nodes: 3, memory_gb: 1}
train: {cpus: 1, minutes: 30, memory_gb: 2}
limits: {attempts: 10}
