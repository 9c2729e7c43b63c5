"""Submitting a study to Slurm, and following its jobs.

| module | job |
|---|---|
| `submit` | the submission: `submit_tasks`, and `cancel` |
| `arrays` | grouping tasks into job arrays |
| `sbatch` | writing a batch script, and calling sbatch |
| `jobs` | the workspace's record of each job |
| `element` | what a job runs on its compute node |
| `queries` | calling squeue, sacct and sinfo, and parsing their replies |
| `cluster` | the state of a workspace's jobs, and why they ended |
| `stuck` | jobs that can never start |
| `doctor` | checking a site profile against the cluster |
"""
