pack: 17 # 105 elements of fine-tunings, which is more than one array holds
max_parallel: 2
generate: {ranks: 1, memory_gb: 1}
train: {cpus: 1, minutes: 30, memory_gb: 2}
limits: {attempts: 10}
